"""Find the unlabelled images that would show a student what is held out."""

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.classes import group_of
from finetune_app.data.copies import find_copies
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, VALIDATION, Source
from finetune_app.data.store import Checks


def copies_of_labelled(dataset: Dataset, joint: Source, checks: Checks, threads: int) -> np.ndarray:
    """For each of `joint`'s images. The labelled come first, and all targets are alike."""
    families, _ = find_copies(joint, checks, dataset.preprocessing, threads)
    return np.isin(families, families[: len(dataset.source)])


def in_held_out_groups(dataset: Dataset, names: list[str], config: DataConfig) -> np.ndarray:
    """For each unlabelled image. Only a path can tell its group."""
    groups = dataset.source.groups
    if not (groups and config.group_pattern):
        return np.zeros(len(names), bool)
    members = np.concatenate([dataset.splits[VALIDATION], dataset.splits[TEST]])
    held_out = {groups.values[code] for code in groups.codes[members].tolist()}
    return np.array([group_of(name, config.group_pattern) in held_out for name in names], bool)
