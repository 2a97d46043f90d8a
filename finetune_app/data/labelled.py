"""Labelled images to score a trained model on, from class folders or a label file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.classes import spelled_once, spelling
from finetune_app.data.folder import list_class_folders
from finetune_app.data.label_file import label_paths, list_label_files
from finetune_app.data.samples import ONE, SPLITS
from finetune_app.data.walk import existing_folder
from finetune_app.runtime.errors import UserError, listing


@dataclass(frozen=True)
class Labelled:
    """Image files with their targets, in the order of the model's outputs."""

    root: Path
    names: list[str]  # paths from the root
    splits: list[str]  # train where the data names none
    targets: np.ndarray  # as a `Dataset` has them
    missing: list[str]
    warnings: list[str]


def list_labelled(config: DataConfig, label_kind: str, classes: Sequence[str]) -> Labelled:
    """Reads the label file `config.labels` if there is one, and else the folders in the root."""
    if config.labels:
        root, found = label_paths(config)[0], list_label_files(config, label_kind, classes)
    elif label_kind == ONE:
        root = existing_folder(str(config.root), "The folder")
        found = list_class_folders(root, config)
    else:
        raise UserError("Class folders give one class an image. This model needs a label file.")

    labels = spelled_once(found, label_kind, replace(config, label_case="keep"))
    present = labels.counts()
    # A model's class stands for any spelling that fits no other.
    fold = str.casefold if len({name.casefold() for name in classes}) == len(classes) else str
    known = {fold(spelling(name)): name for name in classes}
    names = {old: new for old in labels.classes if (new := known.get(fold(spelling(old))))}
    if unknown := [name for name in present if name not in names]:
        raise UserError(
            f"The model has no such classes:{listing(unknown)}\nIt knows:{listing(classes)}"
        )
    labels.rename(names, list(classes))
    if label_kind != ONE and (lacking := list(compress(classes, np.isnan(labels.targets).all(0)))):
        labels.warnings.append(f"The scores leave out what has no labels here:{listing(lacking)}")
    rows = np.flatnonzero(labels.labelled).tolist()
    return Labelled(
        root,
        [found.names[row] for row in rows],
        [SPLITS[found.splits[row]] for row in rows],
        labels.targets[rows].astype(np.int64 if label_kind == ONE else np.float32),
        found.missing,
        found.warnings + labels.warnings,
    )
