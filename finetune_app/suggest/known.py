"""The images that need no label: those that have one, and copies of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.checkpoint.migrate import read_configs
from finetune_app.config import DataConfig
from finetune_app.data.copies import NEAR, are_one_picture
from finetune_app.data.decode import SKETCH_SIDE, examine, read_file
from finetune_app.data.label_file import list_label_files
from finetune_app.data.labels.locate import is_image_name
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.inference.inputs import find_images
from finetune_app.runtime.files import read_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.tasks.task import Task

_NEAREST_TRIED = 3


def _run_of(model: Path | None) -> RunFolder | None:
    return run if model and model == (run := RunFolder(model.parent)).model else None


def data_of_run(model: Path | None) -> DataConfig:
    run = _run_of(model)
    return read_configs(run).plan.data if run and run.config.is_file() else DataConfig()


def images_of_run(model: Path | None, data: DataConfig) -> list[Path]:
    """The files at hand, of all splits of the run that holds this model folder."""
    if not (run := _run_of(model)) or not run.dataset.is_file():
        return []
    # A large set has an entry for each split, which is longer.
    images = {n: own for n, own in read_record(run.dataset)["images"].items() if len(own) == 3}
    start = Path(read_record(run.identity).get("cwd") or ".")  # of its relative paths
    root = Path(data.root or Path(data.labels or "").parent).expanduser()
    root = start / root if (start / root).is_dir() else root
    return [root / name for name in images if (root / name).is_file()]


def images_named(places: Sequence[Path], task: Task) -> list[Path]:
    """Images, folders of them, and the rows of label files that have a label."""
    found: list[Path] = []
    for place in places:
        if not place.is_file() or is_image_name(place.name):
            found += find_images([place])[0]
            continue
        config = DataConfig("csv", labels=str(place), **task.reading)
        config = replace(config, empty_labels="unlabelled")
        listed = list_label_files(config, task.label_kind)
        found += map(listed.path, np.flatnonzero(listed.labels.labelled).tolist())
    return found


class Pictures:
    """Knows a picture again after it was saved anew or resized, by the data check's rule."""

    def __init__(self, preprocessing: Preprocessing, most: int) -> None:
        self._preprocessing = replace(preprocessing, image_size=64, windows=1)
        self._sketches = np.zeros((most, SKETCH_SIDE**2), np.float32)
        self._files: list[tuple[Path, tuple[int, int]]] = []
        self._digests: set[int] = set()

    def add(self, path: Path, content: bytes) -> bool:
        """Returns whether it is new."""
        own = examine(content, self._preprocessing)
        distances = np.square(self._sketches[: len(self._files)] - own.sketch).mean(1) ** 0.5
        near = (
            self._files[at] for at in distances.argsort()[:_NEAREST_TRIED] if distances[at] < NEAR
        )
        if own.digest in self._digests or any(
            are_one_picture(map(read_file, (path, other)), (own.size, size), self._preprocessing)
            for other, size in near
        ):
            return False
        self._sketches[len(self._files)] = own.sketch
        self._files.append((path, own.size))
        self._digests.add(own.digest)
        return True
