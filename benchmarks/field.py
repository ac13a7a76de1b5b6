"""The contenders of the CPU benchmark. Their files are kept in a folder, and made only if they are not there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import Contender
from ct_deploy import Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.samples import CALIBRATION_IMAGES
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.exporter import export
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.engines import CPU_ENGINES
from ct_deploy.runtime.files import sha256_of
from ct_deploy.runtime.framing import Pixels, Size, size_text
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.sources import image_paths, spread
from ct_deploy.runtime.spec import Precision, Spec


@dataclass(frozen=True)
class Entry:
    name: str
    ours: bool
    canvas: Size
    open: Callable[[int], Contender]
    """Takes the number of threads."""


@dataclass
class Field:
    """One checkpoint on one canvas."""

    checkpoint: Path
    canvas: Size
    calib: Path
    folder: Path
    reporter: Reporter

    def ours(self, precision: Precision, label: str = "ct-deploy") -> list[Entry]:
        """By `export` and `build`, with their defaults and no labels."""
        paths = {engine: self.built(engine, precision) for engine in CPU_ENGINES}
        return [
            Entry(f"{label} {precision}, {engine}", True, self.canvas, partial(_detector, path))
            for engine, path in paths.items()
        ]

    def built(self, engine: str, precision: Precision, min_agreement: float | None = None) -> Path:
        calib = self.calib if precision == "int8" else None
        options = BuildOptions(engine, precision, self.canvas, calib=calib, min_agreement=min_agreement)
        return self._file(f"{engine}-{precision}.onnx", lambda path: build(self._export, path, options, self.reporter))

    def fastest_peer(self) -> Entry:
        path = self._file("nncf.xml", lambda path: peers.quantise_nncf(self._plain_file, self._canvases(), path))
        return self._peer("OpenVINO and NNCF int8", partial(peers.open_vino, path))

    def other_peers(self) -> list[Entry]:
        stock = self._file("stock.onnx", lambda path: peers.quantise_stock(self._plain_file, self._canvases(), path))
        return [
            self._peer("PyTorch eager", partial(peers.eager, self._plain)),
            self._peer("ONNX Runtime", partial(peers.onnx_runtime, self._plain_file)),
            self._peer("ONNX Runtime int8", partial(peers.onnx_runtime, stock)),
            self._peer("OpenVINO", partial(peers.open_vino, self._plain_file)),
        ]

    def _peer(self, name: str, runner: Callable[[int], peers.Runner]) -> Entry:
        return Entry(name, False, self.canvas, lambda threads: peers.framed(runner(threads), self._spec))

    def _file(self, ending: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / f"{self._name}.{size_text(self.canvas)}.{ending}"
        if not path.exists():
            self.reporter.note(f"Making {path.name}")
            make(path)
        return path

    def _canvases(self) -> list[Pixels]:
        paths = spread(image_paths(self.calib), CALIBRATION_IMAGES)
        return [self._spec.framing.frame(load_image(path))[0] for path in paths]

    @cached_property
    def _name(self) -> str:
        return f"{self.checkpoint.stem}-{sha256_of(self.checkpoint)[:8]}"

    @cached_property
    def _export(self) -> Path:
        path = self.folder / f"{self._name}.onnx"
        return path if path.exists() else export(self.checkpoint, path, reporter=self.reporter)

    @cached_property
    def _spec(self) -> Spec:
        spec = read_spec(self._export)
        return replace(spec, framing=spec.framing.on_canvas(self.canvas))

    @cached_property
    def _plain(self) -> peers.Plain:
        return peers.Plain(load_checkpoint(self.checkpoint)[0], self._spec.top_k)

    @property
    def _plain_file(self) -> Path:
        return self._file("plain.onnx", lambda path: peers.export_plain(self._plain, self._canvases()[0], path))


def _detector(path: Path, threads: int) -> Contender:
    return partial(Detector(path, threads=threads).detect, threshold=0)
