"""Batches of crops with their targets. Each depends only on the seed and its place in the run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.images import load_image
from ct_deploy.training.augment import SCALES, augment
from ct_deploy.training.examples import Example, Objects

Batch: TypeAlias = tuple[Tensor, dict[str, Tensor]]
"""uint8 BGR crops (N, side, side, 3), and their targets by name."""


@dataclass(frozen=True)
class Batches(Dataset[Batch | DeployError]):
    examples: Sequence[Example]
    framing: Framing
    side: int
    batch: int
    seed: int
    targets: Callable[[Objects, int], Mapping[str, NDArray[Any]]] | None = None
    scales: tuple[float, float] = SCALES

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.batch)

    def __getitem__(self, step: int) -> Batch | DeployError:
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.examples))
        random = np.random.default_rng([self.seed, 1, step])
        items = []
        for index in order.take(range(place * self.batch, (place + 1) * self.batch), mode="wrap"):
            example = self.examples[index]
            try:
                image = load_image(example.path)
            except DeployError as error:
                return error  # raised in a worker, it would arrive with a traceback in its message
            crop, objects = augment(image, example.objects, self.framing, self.side, random, self.scales)
            items.append((crop, self.targets(objects, self.side) if self.targets else {}))
        crops, targets = default_collate(items)
        return crops, targets

    def stream(self, steps: range, workers: int, pinned: bool) -> Iterator[Batch]:
        """The batches of these steps, made ahead by other processes."""
        for batch in DataLoader(
            self, None, sampler=steps, num_workers=workers, pin_memory=pinned, worker_init_fn=_one_thread
        ):
            if isinstance(batch, DeployError):
                raise batch
            yield batch


def _one_thread(_: int) -> None:
    cv2.setNumThreads(0)
