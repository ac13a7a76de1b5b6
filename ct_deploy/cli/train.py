from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Config, Threads, TorchDevice
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.runtime.errors import needs_extra
from ct_deploy.runtime.files import opened
from ct_deploy.training.history import best_of, duration
from ct_deploy.training.options import TrainOptions


def command(
    annotations: Annotated[Path, typer.Option(metavar="COCO.json", help="The labels.")],
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of their images.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.pth", help="Gets the best weights.")],
    val_annotations: Annotated[
        Path | None, typer.Option(metavar="COCO.json", help="Labels to validate on. By default, a tenth is held back.")
    ] = None,
    val_images: Annotated[Path | None, typer.Option(metavar="DIR", help="Their folder, if not --images.")] = None,
    family: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="centernet (the default), centernet-iou, csp, densebox, fcos or yolov1."),
    ] = None,
    backbone: Annotated[str | None, typer.Option(metavar="NAME", help="One of timm's. By default, ResNet-18.")] = None,
    pretrained: Annotated[bool, typer.Option(help="Download the backbone's ImageNet weights.")] = True,
    start: Annotated[Path | None, typer.Option("--from", metavar="CKPT", help="Fine-tune this checkpoint.")] = None,
    config: Config = None,
    size: Annotated[
        int | None, typer.Option(metavar="PX", help="Scale images to this longer side. By default, at most 512.")
    ] = None,
    crop: Annotated[int | None, typer.Option(metavar="PX", help="The side of the crops that it learns from.")] = None,
    stride: Annotated[
        int | None, typer.Option(metavar="PX", help="Per cell of the maps. By default, the family's.")
    ] = None,
    epochs: Annotated[int, typer.Option(metavar="N")] = TrainOptions.epochs,
    batch: Annotated[int, typer.Option(metavar="N")] = TrainOptions.batch,
    learning_rate: Annotated[float, typer.Option(metavar="RATE", help="AdamW's.")] = TrainOptions.learning_rate,
    seed: Annotated[int, typer.Option(metavar="N")] = TrainOptions.seed,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished run, if there is one.")] = False,
    device: TorchDevice = None,
    threads: Threads = None,
) -> None:
    """Train a detector on images with COCO labels."""
    options = TrainOptions(
        annotations=annotations,
        images=images,
        val_annotations=val_annotations,
        val_images=val_images,
        family=family,
        backbone=backbone,
        pretrained=pretrained,
        start=start,
        config=config,
        size=size,
        crop=crop,
        stride=stride,
        epochs=epochs,
        batch=batch,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
        threads=threads,
        resume=resume,
    )
    reporter = TerminalReporter()
    with needs_extra("train"):
        with opened(annotations, "annotation file"), reporter.step("Loading PyTorch"):
            import matplotlib  # noqa: F401 - missed now, and not after the first epoch

            from ct_deploy.training.hardware import keep_freed_memory
            from ct_deploy.training.trainer import plot_path, train

        keep_freed_memory()
        history = train(output, options, reporter)
    best, seconds = best_of(history), sum(epoch.seconds for epoch in history)
    assert best is not None
    waiting = sum(epoch.waiting_seconds for epoch in history) / seconds
    rows = [
        ("file", f"{output} ({output.stat().st_size / 1e6:.1f} MB)"),
        ("validation", f"AP {best.ap:.2f}, AP50 {best.ap50:.2f}, after epoch {best.number} of {epochs}"),
        ("time", f"{duration(seconds)}, {waiting:.1%} of it waiting for data"),
        ("curves", str(plot_path(output))),
    ]
    table(rows, numbers=False)
