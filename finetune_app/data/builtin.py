"""Data sets that come from a library: scikit-learn's digits, and torchvision's by name."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finetune_app.config import DataConfig
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, Listing, Sample, Source
from finetune_app.runtime.cache import key_of
from finetune_app.runtime.errors import UserError, first_line, suggestion
from finetune_app.runtime.world import World

# torchvision's data sets agree on no attribute for their labels.
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels")


def digits_source() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    samples = [Sample(f"digits/{i}", str(label), TRAIN) for i, label in enumerate(digits.target)]
    return Source(Listing(samples), lambda index: Image.fromarray(pixels[index]), "digits")


def torchvision_source(config: DataConfig, root: Path, world: World) -> Source:
    parts: dict[str, Any] = {}
    # Rank 0 downloads first, then one rank on each node that does not share its disk.
    own_turn = 0 if world.is_main else 1 if world.local_rank == 0 else 2
    for turn in range(3):
        if turn == own_turn:
            parts = _open_splits(config, root, download=turn < 2)
        world.barrier()

    samples, places = [], []
    for split, dataset in parts.items():
        names = _class_names(dataset)
        for index, label in enumerate(_labels(dataset)):
            samples.append(Sample(f"{split}/{index}", names[label] if names else str(label), split))
            places.append((dataset, index))

    def load(position: int) -> Image.Image:
        dataset, index = places[position]
        image: Image.Image = dataset[index][0]
        return image

    files = (path for path in sorted(root.rglob("*")) if path.is_file())
    stamp = world.on_main(lambda: key_of([(path, path.stat().st_ctime_ns) for path in files]))
    return Source(Listing(samples), load, key_of(config.name, config.args, stamp))


def _open_splits(config: DataConfig, root: Path, download: bool) -> dict[str, Any]:
    from torchvision import datasets

    known = {name.lower(): name for name in datasets.__all__}
    name = str(config.name)
    if name.lower() not in known:
        raise UserError(f"torchvision has no data set '{name}'. {suggestion(name, known.values())}")
    kind = getattr(datasets, known[name.lower()])
    accepted = {
        parameter
        for base in getattr(kind, "__mro__", ())
        for parameter in inspect.signature(base.__init__).parameters
    }
    options = ({"download": download} if "download" in accepted else {}) | config.args

    def named(*splits: str) -> Any:
        for split in splits:
            try:
                return kind(root, split=split, **options)
            except ValueError as error:
                if "argument split" not in str(error):
                    raise
        return None

    try:
        if "train" in accepted:
            return {s: kind(root, train=s == TRAIN, **options) for s in (TRAIN, TEST)}
        if "split" not in accepted:
            return {TRAIN: kind(root, **options)}
        found = {TRAIN: named("train", "trainval"), VALIDATION: named("val"), TEST: named("test")}
        return {split: dataset for split, dataset in found.items() if dataset is not None}
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot load torchvision's {name} from {root}: {first_line(error)}\nCheck the "
            "network and data.args, or point data.root at a copy."
        ) from error


def _class_names(dataset: Any) -> list[str]:
    """Imagenette lists several synonyms for a class."""
    names = [n if isinstance(n, str) else n[0] for n in getattr(dataset, "classes", [])]
    return names if len(set(names)) == len(names) else []


def _labels(dataset: Any) -> list[int]:
    for attribute in _LABEL_ATTRIBUTES:
        if getattr(dataset, attribute, None) is not None:
            return [int(label) for label in getattr(dataset, attribute)]
    return [int(label) for _, label in getattr(dataset, "_samples", dataset)]
