"""torchvision's data sets, by name."""

import inspect
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets

from finetune_app.core.cache import key_of
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, first_line, suggestion
from finetune_app.core.world import World, main_rank_first
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, NumberedNames, Source, split_codes
from finetune_app.data.sources.walk import all_files, stamp_of

# torchvision's data sets agree on no attribute for their labels, and on no names for their splits.
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")
_SPLIT_ARGUMENTS = {VALIDATION: ("val", "valid"), TRAIN: ("train", "trainval"), TEST: ("test",)}


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    if not data.name:
        raise UserError("Name the torchvision data set with data.name=.")
    default_root = Path(config.cache.dir, "torchvision", data.name.lower())
    root = Path(data.root or default_root).expanduser()
    parts = main_rank_first(world, lambda download: _open_splits(data, root, download))

    labels = []
    splits = []
    for split, dataset in parts.items():
        classes = class_names(dataset)
        labels += [classes[label] if classes else str(label) for label in _class_numbers(dataset)]
        splits += [split] * len(dataset)
    names = NumberedNames({split: len(dataset) for split, dataset in parts.items()})

    def load(row: int) -> Image.Image:
        split, index = names.locate(row)
        try:
            image: Image.Image = parts[split][index][0]
        except OSError as error:
            raise UnreadableImage(first_line(error)) from error
        return image

    files_stamp = world.on_main(lambda: stamp_of(all_files(root)))
    return Source(
        name_row=names,
        splits=split_codes(splits),
        labels=OneClass.of(labels),
        load_row=load,
        stamp=key_of(data.name, data.args, list(parts), files_stamp),
        deliberate=frozenset(labels),
    )


def _open_splits(config: DataConfig, root: Path, download: bool) -> dict[str, Any]:
    """A torchvision data set for each split that this one has."""
    name = str(config.name)
    dataset_class = _dataset_class(name)
    parameters: set[str] = set()
    for base in getattr(dataset_class, "__mro__", ()):  # a subclass may take just **kwargs
        parameters.update(inspect.signature(base.__init__).parameters)
    options = dict(config.args)
    if "download" in parameters:
        options.setdefault("download", download)

    try:
        if "train" in parameters:
            return {
                TRAIN: dataset_class(root, train=True, **options),
                TEST: dataset_class(root, train=False, **options),
            }
        if "split" not in parameters:
            return {TRAIN: dataset_class(root, **options)}
        parts = {
            split: _open_named_split(dataset_class, root, arguments, options)
            for split, arguments in _SPLIT_ARGUMENTS.items()
        }
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot load torchvision's {name} from {root}: {first_line(error)}\nCheck the "
            "network and data.args, or point data.root at a copy."
        ) from error
    return {split: parts[split] for split in (TRAIN, VALIDATION, TEST) if parts[split] is not None}


def _dataset_class(name: str) -> Any:
    """In any letter case."""
    names = {exact.lower(): exact for exact in datasets.__all__}
    if name.lower() not in names:
        raise UserError(f"torchvision has no data set '{name}'. {suggestion(name, names.values())}")
    return getattr(datasets, names[name.lower()])


def _open_named_split(
    dataset_class: Any, root: Path, arguments: Sequence[str], options: dict[str, Any]
) -> Any:
    """With the first of these values for `split` that the class takes. None if it takes none."""
    for argument in arguments:
        try:
            return dataset_class(root, split=argument, **options)
        except ValueError as error:
            if "argument split" not in str(error):
                raise
    return None


def class_names(dataset: Any) -> list[str]:
    """Empty if it has none, or if two classes share a name."""
    # Caltech calls its classes categories, and Imagenette lists several synonyms for each.
    classes = getattr(dataset, "classes", getattr(dataset, "categories", []))
    names = [name if isinstance(name, str) else name[0] for name in classes]
    return names if len(set(names)) == len(names) else []


def _class_numbers(dataset: Any) -> list[int]:
    name = type(dataset).__name__
    labels = np.array([np.asarray(label).tolist() for label in _raw_labels(dataset)], dtype=object)
    if name == "QMNIST":  # the class, and then the writer and the like
        labels = labels[:, 0]
    values = labels.ravel().tolist()  # they may be a column vector
    if len(values) != len(dataset) or not all(isinstance(value, Real) for value in values):
        raise UserError(f"torchvision's {name} does not give one class for each image.")
    return [int(value) for value in values]


def _raw_labels(dataset: Any) -> Any:
    """From an attribute where there is one, as going through the data set decodes every image."""
    for attribute in _LABEL_ATTRIBUTES:
        labels = getattr(dataset, attribute, None)
        if labels is not None:
            return labels
    return [label for _, label in getattr(dataset, "_samples", dataset)]
