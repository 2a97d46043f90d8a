"""Settle a source's classes: one spelling for each, and those that a model has or can learn."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, listing, suggestion
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import Ignored
from finetune_app.data.samples import (
    MAX_CLASSES,
    MAX_IMAGES,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Coded,
    Source,
    refuse_past,
)
from finetune_app.data.text import spelling

# All that tells `sea lion` from `sea_lion` and `sea lion.`.
_NO_MATTER = re.compile(r"[\u200c\u200d\ufe0f]|\.$|(?<=[^\W\d])[ _-](?=[^\W\d])")


def for_training(source: Source, config: DataConfig) -> Source:
    """With the classes of the training split, and the images that have a label among them."""
    refuse_past(len(source), MAX_IMAGES, "images")
    refuse_past(len(source.classes), MAX_CLASSES, "classes", "Are these the right labels?")
    so_far, labels = listing(source.warnings), _spelled_once(source, config)
    usable = labels.labelled
    if config.ignore_labels and labels.ignores_images:
        source.notes.append(f"Left out {np.sum(~usable)} image(s) by data.ignore_labels.")
    elif not usable.all():
        count = np.sum(~usable)
        source.warnings.append(f"Left out {count} image(s) whose label is empty or unknown.")
    learned = labels.present(source.splits == SPLITS.index(TRAIN))
    if not learned:
        raise UserError(f"Found no labelled images to train on.{so_far}")
    if len(learned) < labels.fewest_classes:
        raise UserError(
            f"Found only one class, '{min(learned)}'. Training needs two classes or more, each "
            f"in a folder of data.root or named in a label file.{so_far}"
        )
    if labels.has_classes:
        usable &= ~_unscored(source, labels, learned)
        labels = labels.renamed({name: name for name in learned})
    source = replace(source, labels=labels).take(usable & labels.labelled)
    source.warnings.extend(source.labels.doubts())
    if unknown := source.labels.unknown_cells:
        marks = "such as NA, or -1 for unsure" if labels.are_lists else "empty or NA"
        note = f"The loss and the scores leave out {unknown:,} unknown cell(s) ({marks})."
        source.notes.append(note)
    return replace(source, groups=source.groups or _groups_by_pattern(source, config))


def for_scoring(source: Source, config: DataConfig, classes: Sequence[str]) -> Source:
    """With a trained model's classes in its order, and the images that have a label."""
    labels = _spelled_once(source, replace(config, label_case="keep"))
    # A model's class stands for any spelling that fits no other.
    spelled, folds = list(map(spelling, classes)), (_loosely, str.casefold)
    fold = next((own for own in folds if len(set(map(own, spelled))) == len(classes)), str)
    known = {fold(spelling(name)): name for name in classes}
    names = {old: new for old in labels.classes if (new := known.get(fold(spelling(old))))}
    if unknown := [name for name in labels.present() if name not in names]:
        raise UserError(
            f"The model has no such classes:{listing(unknown)}\nIt knows:{listing(classes)}"
        )
    labels = labels.renamed(names, list(classes))
    if labels.targets.ndim > 1 and (lacking := np.isnan(labels.targets).all(0)).any():
        some = listing(compress(classes, lacking))
        source.warnings.append(f"The scores leave out what has no labels here:{some}")
    return replace(source, labels=labels).take(labels.labelled)


def _loosely(name: str) -> str:
    """pandas and spreadsheets turn the class 007 into 7."""
    return name.lstrip("0") if name.isdecimal() else name.casefold()


def _spelled_once(source: Source, config: DataConfig) -> Labels:
    """The labels without the ignored ones, and with one spelling for each."""
    labels = source.labels
    if not labels.has_classes:
        return labels
    looks = {name: spelling(name) for name in labels.classes}
    # Beside numbers, the cells that hold ignored labels have been read as unknown.
    ignored = set() if labels.has_numbers else set(map(spelling, config.ignore_labels))
    spellings = Counter(looks.values())
    for name in sorted(ignored - {"", *spellings}):
        # It may have fitted a number in another spelling, or a cell among flags.
        if any(map(Ignored([name]).fits, spellings)) or (labels.are_lists and labels.unknown_cells):
            continue
        nearest = suggestion(name, list(spellings)[:1000])
        source.warnings.append(f"No image has the label '{name}' of data.ignore_labels. {nearest}")
    # A label that is always spelled one way keeps that spelling.
    names = {n: own if spellings[own] > 1 else n for n, own in looks.items() if own not in ignored}
    labels = labels.renamed(names, list(dict.fromkeys(names.values())))

    counts, usual, firsts, pairs = labels.present(), dict[str, str](), dict[str, str](), []
    for name in sorted(counts, key=lambda name: -counts[name]):
        # `Cat` and `cat` are mostly one class typed twice, but `A` and `a` can be two.
        first = usual.setdefault(spelling(name).casefold(), name)
        if first != name and config.label_case == "check" and {first, name} - source.deliberate:
            raise UserError(
                f"The labels '{first}' and '{name}' differ only in letter case. Set "
                "data.label_case=merge if they are one class, or data.label_case=keep."
            )
        outline = _NO_MATTER.sub("", unicodedata.normalize("NFKC", name)).casefold()
        if first == name != firsts.setdefault(outline, name):
            pairs.append(f"{firsts[outline]!r} and {name!r}")
    if pairs:
        source.warnings.append(f"Some labels look alike, but count as two:{listing(pairs)}")
    if config.label_case == "merge":
        return labels.renamed({name: usual[spelling(name).casefold()] for name in counts})
    return labels


def _unscored(source: Source, labels: Labels, learned: dict[str, int]) -> np.ndarray:
    """The images of a test split that has none of the training classes."""
    for split in (VALIDATION, TEST):
        members = source.splits == SPLITS.index(split)
        counts = labels.present(members)
        strangers = [name for name in counts if name not in learned]
        some = ", ".join(strangers[:10]) or "no labels"
        if len(strangers) < len(counts) or not (members & labels.labelled).any():
            if strangers:
                source.warnings.append(
                    f"{len(strangers)} class(es) of the {split} split have no training images, so "
                    f"they cannot be learned and their {sum(map(counts.__getitem__, strangers))} "
                    f"label(s) are left out of the scores: {some}."
                )
        elif split == VALIDATION:
            raise UserError(
                f"The validation split shares no class with the training split: it has {some}, "
                f"against {', '.join(list(learned)[:10])}. Label it with the same classes, or "
                "leave it out with data.exclude, and a part of the training split is held out."
            )
        else:
            source.warnings.append(
                f"The test split is not scored: it has {some}, and none of the training classes."
            )
            return np.asarray(members)
    return np.zeros(len(source), bool)


def _groups_by_pattern(source: Source, config: DataConfig) -> Coded | None:
    if config.group_column:
        raise UserError(
            f"data={config.source} has no columns for data.group_column. Set data.group_pattern "
            "to a regular expression that finds the group in a file's path."
        )
    if not (pattern := config.group_pattern):
        return None
    return Coded.of(group_of(source.name(index), pattern) for index in range(len(source)))


def group_of(name: str, pattern: str) -> str:
    if not (match := re.search(pattern, name)):
        raise UserError(f"data.group_pattern={pattern} does not fit {name}.")
    return "/".join(filter(None, match.groups())) or match[0]
