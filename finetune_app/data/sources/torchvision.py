"""torchvision's data sets, by name."""

import inspect
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finetune_app.core.cache import key_of
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, first_line, suggestion
from finetune_app.core.world import World, in_turns
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, NumberedNames, Source, split_codes
from finetune_app.data.sources.walk import all_files, stamp_of

# torchvision's data sets agree on no attribute for their labels.
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    default = Path(config.cache.dir, "torchvision", str(data.name).lower())
    root = Path(data.root or default).expanduser()
    parts = in_turns(world, lambda download: _open_splits(data, root, download))

    labels, splits = [], []
    for split, dataset in parts.items():
        classes = _class_names(dataset)
        labels += [classes[label] if classes else str(label) for label in _labels(dataset)]
        splits += [split] * len(dataset)
    names = NumberedNames({split: len(dataset) for split, dataset in parts.items()})

    def load(row: int) -> Image.Image:
        split, index = names.place(row)
        try:
            image: Image.Image = parts[split][index][0]
        except OSError as error:
            raise UnreadableImage(first_line(error)) from error
        return image

    stamp = world.on_main(lambda: stamp_of(all_files(root)))
    return Source(
        names,
        split_codes(splits),
        OneClass.of(labels),
        load_row=load,
        stamp=key_of(data.name, data.args, list(parts), stamp),
        deliberate=frozenset(labels),
    )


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
        validation = named("val", "valid")
        found = {TRAIN: named("train", "trainval"), VALIDATION: validation, TEST: named("test")}
        return {split: dataset for split, dataset in found.items() if dataset is not None}
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot load torchvision's {name} from {root}: {first_line(error)}\nCheck the "
            "network and data.args, or point data.root at a copy."
        ) from error


def _class_names(dataset: Any) -> list[str]:
    """Imagenette lists several synonyms for a class, and Caltech calls them categories."""
    categories = getattr(dataset, "categories", [])
    names = [n if isinstance(n, str) else n[0] for n in getattr(dataset, "classes", categories)]
    return names if len(set(names)) == len(names) else []


def _labels(dataset: Any) -> list[int]:
    stored = (getattr(dataset, attribute, None) for attribute in _LABEL_ATTRIBUTES)
    labels = next((labels for labels in stored if labels is not None), None)
    if labels is None:
        labels = [label for _, label in getattr(dataset, "_samples", dataset)]
    array = np.array([np.asarray(label).tolist() for label in labels], dtype=object)
    name = type(dataset).__name__
    if name == "QMNIST":  # the class, and then the writer and the like
        array = array[:, 0]
    values = array.ravel().tolist()  # they may be a column vector
    if len(values) != len(dataset) or not all(isinstance(value, Real) for value in values):
        raise UserError(f"torchvision's {name} does not give one class for each image.")
    return list(map(int, values))
