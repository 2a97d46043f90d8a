"""Run a model over image files, a batch at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from finetune_app.data.decode import UnreadableImage, decode, read_file
from finetune_app.models.model_folder import Classifier
from finetune_app.runtime import terminal
from finetune_app.runtime.hardware import cores_per_rank
from finetune_app.runtime.world import World

Result = tuple[Path, torch.Tensor | UnreadableImage]


def classify(
    classifier: Classifier, paths: Iterable[Path], count: int, batch_size: int
) -> Iterator[Result]:
    """Each file in order, with its class probabilities or the reason it cannot be read."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module, preprocessing = classifier.module.to(device), classifier.preprocessing

    def pixels(path: Path) -> np.ndarray | UnreadableImage:
        try:
            return decode(read_file(path), preprocessing)
        except UnreadableImage as reason:
            return reason

    with ThreadPoolExecutor(cores_per_rank(World())) as pool, terminal.progress_bar() as bar:
        remaining = iter(bar.track(paths, total=count, description="Predicting"))
        while batch := list(islice(remaining, batch_size)):
            decoded = list(pool.map(pixels, batch))
            rows: Iterator[torch.Tensor] = iter(())
            if readable := [item for item in decoded if isinstance(item, np.ndarray)]:
                inputs = preprocessing.centre_view(torch.from_numpy(np.stack(readable)).to(device))
                with torch.inference_mode():
                    rows = iter(module(inputs).softmax(1).cpu())
            for path, item in zip(batch, decoded, strict=True):
                yield path, item if isinstance(item, UnreadableImage) else next(rows)
