"""Detect in a folder of images on a Ray cluster, and write a row for each image as Parquet.

    pip install 'ray[data]'
    python -m examples.ray_batch MODEL IMAGES OUT [--address auto]

Every node needs ct-deploy, and must reach IMAGES and OUT, which may be s3:// or gs:// addresses. The model travels
through Ray. Without --address, Ray starts on this machine alone.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ct_deploy import DeployError, Detector
from ct_deploy.runtime.sources import IMAGE_SUFFIXES


class Detect:
    """Ray makes one for each actor. One thread each does the most work per core."""

    def __init__(self, model: bytes) -> None:
        self.folder = tempfile.TemporaryDirectory()
        path = Path(self.folder.name, "model")
        path.write_bytes(model)
        self.detector = Detector(path, threads=1)

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        try:
            found, error = self.detector.detect(row["bytes"]).to_records(), ""
        except DeployError as fault:  # a bad file gets its row, and the job goes on
            found, error = [], str(fault)
        return {"path": row["path"], "detections": json.dumps(found), "error": error}


@contextmanager
def on_this_machine() -> Iterator[None]:
    """Settings for a Ray that talks to nobody else. They are read as it is imported."""
    with tempfile.TemporaryDirectory() as home:
        # Even with statistics off, Ray asks the clouds' metadata services where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        before = os.environ.get("HOME", "")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # loopback
        try:
            yield
        finally:
            os.environ["HOME"] = before


def main(model: Path, images: str, output: str, address: str) -> None:
    import ray

    ray.init(address, include_dashboard=False if address == "local" else None)
    try:
        actors = max(1, int(ray.cluster_resources()["CPU"]) - 1)  # one core reads and writes
        files = ray.data.read_binary_files(images, include_paths=True, file_extensions=[s[1:] for s in IMAGE_SUFFIXES])
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=actors)
        files.map(Detect, fn_constructor_args=[model.read_bytes()], compute=pool, num_cpus=1).write_parquet(output)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images")
    parser.add_argument("output")
    parser.add_argument("--address", default="local", help="of a running cluster")
    arguments = parser.parse_args()
    if arguments.address == "local":
        with on_this_machine():
            main(**vars(arguments))
    else:
        main(**vars(arguments))
