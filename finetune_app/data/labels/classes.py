"""Settle a source's classes: one spelling for each, and those that a model has or can learn."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, listing, suggestion
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import IgnoredLabels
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
_PUNCTUATION = re.compile(r"[\u200c\u200d\ufe0f]|\.$|(?<=[^\W\d])[ _-](?=[^\W\d])")


def for_training(source: Source, config: DataConfig) -> Source:
    """With the classes of the training split, and the images that have a label among them."""
    refuse_past(len(source), MAX_IMAGES, "images")
    refuse_past(len(source.classes), MAX_CLASSES, "classes", "Are these the right labels?")
    earlier_warnings = listing(source.warnings)
    labels = _spelled_once(source, config)

    is_usable = labels.labelled
    unlabelled = np.sum(~is_usable)
    if config.ignore_labels and labels.ignores_images:
        source.notes.append(f"Left out {unlabelled} image(s) by data.ignore_labels.")
    elif unlabelled:
        source.warnings.append(f"Left out {unlabelled} image(s) whose label is empty or unknown.")

    learned = list(labels.present(source.splits == SPLITS.index(TRAIN)))
    if not learned:
        raise UserError(f"Found no labelled images to train on.{earlier_warnings}")
    if len(learned) < labels.fewest_classes:
        raise UserError(
            f"Found only one class, '{min(learned)}'. Training needs two classes or more, each "
            f"in a folder of data.root or named in a label file.{earlier_warnings}"
        )
    if labels.has_classes:
        for split in (VALIDATION, TEST):
            if not _can_be_scored(source, labels, split, learned):
                is_usable &= source.splits != SPLITS.index(split)
        labels = labels.renamed({name: name for name in learned})
    source = replace(source, labels=labels).take(is_usable & labels.labelled)

    source.warnings.extend(source.labels.doubts())
    if unknown := source.labels.unknown_cells:
        marks = "such as NA, or -1 for unsure" if labels.are_lists else "empty or NA"
        note = f"The loss and the scores leave out {unknown:,} unknown cell(s) ({marks})."
        source.notes.append(note)
    return replace(source, groups=source.groups or _groups_by_pattern(source, config))


def for_scoring(source: Source, config: DataConfig, classes: Sequence[str]) -> Source:
    """With a trained model's classes in its order, and the images that have a label."""
    labels = _spelled_once(source, replace(config, label_case="keep"))
    key_of = _loosest_key(classes)
    class_by_key = {key_of(spelling(name)): name for name in classes}
    names = {}
    for name in labels.classes:
        if model_class := class_by_key.get(key_of(spelling(name))):
            names[name] = model_class
    unknown = [name for name in labels.present() if name not in names]
    if unknown:
        raise UserError(
            f"The model has no such classes:{listing(unknown)}\nIt knows:{listing(classes)}"
        )

    labels = labels.renamed(names, list(classes))
    if labels.targets.ndim > 1:
        unlabelled = listing(compress(classes, np.isnan(labels.targets).all(0)))
        if unlabelled:
            source.warnings.append(f"The scores leave out what has no labels here:{unlabelled}")
    return replace(source, labels=labels).take(labels.labelled)


def _loosest_key(classes: Sequence[str]) -> Callable[[str], str]:
    """A model's class stands for any spelling that fits no other of its classes."""
    for key_of in (_without_case_or_zeros, str.casefold):
        if len({key_of(spelling(name)) for name in classes}) == len(classes):
            return key_of
    return str


def _without_case_or_zeros(name: str) -> str:
    """pandas and spreadsheets turn the class 007 into 7."""
    return name.lstrip("0") if name.isdecimal() else name.casefold()


def _spelled_once(source: Source, config: DataConfig) -> Labels:
    """The labels without the ignored ones, and with one spelling for each."""
    labels = source.labels
    if not labels.has_classes:
        return labels
    spellings = {name: spelling(name) for name in labels.classes}
    variants = Counter(spellings.values())
    # Beside numbers, the cells that hold ignored labels have been read as unknown.
    ignored = set() if labels.has_numbers else set(map(spelling, config.ignore_labels))

    for name in sorted(ignored - {"", *variants}):
        # It may have fitted a number in another spelling, or a cell among flags.
        fits_a_number = any(map(IgnoredLabels([name]).fits, variants))
        if fits_a_number or (labels.are_lists and labels.unknown_cells):
            continue
        nearest = suggestion(name, list(variants)[:1000])
        source.warnings.append(f"No image has the label '{name}' of data.ignore_labels. {nearest}")

    names = {}
    for name, spelled in spellings.items():
        if spelled not in ignored:
            # A label that is always spelled one way keeps that spelling.
            names[name] = spelled if variants[spelled] > 1 else name
    labels = labels.renamed(names, list(dict.fromkeys(names.values())))
    return _with_case_settled(labels, source, config.label_case)


def _with_case_settled(labels: Labels, source: Source, label_case: str) -> Labels:
    """`Cat` and `cat` are mostly one class typed twice, but `A` and `a` can be two."""
    counts = labels.present()
    commonest_by_case: dict[str, str] = {}
    commonest_by_letters: dict[str, str] = {}
    merged = {}
    look_alikes = []
    for name in sorted(counts, key=lambda name: -counts[name]):
        commonest = commonest_by_case.setdefault(spelling(name).casefold(), name)
        merged[name] = commonest
        if commonest == name:
            letters = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", name)).casefold()
            similar = commonest_by_letters.setdefault(letters, name)
            if similar != name:
                look_alikes.append(f"{similar!r} and {name!r}")
        elif label_case == "check" and not {commonest, name} <= source.deliberate:
            raise UserError(
                f"The labels '{commonest}' and '{name}' differ only in letter case. Set "
                "data.label_case=merge if they are one class, or data.label_case=keep."
            )
    if look_alikes:
        source.warnings.append(f"Some labels look alike, but count as two:{listing(look_alikes)}")
    return labels.renamed(merged) if label_case == "merge" else labels


def _can_be_scored(source: Source, labels: Labels, split: str, learned: list[str]) -> bool:
    """False for a test split that has none of the training classes. Warns of those it lacks."""
    is_member = source.splits == SPLITS.index(split)
    counts = labels.present(is_member)
    learned_names = set(learned)
    unlearned = [name for name in counts if name not in learned_names]
    examples = ", ".join(unlearned[:10]) or "no labels"

    has_labels = (is_member & labels.labelled).any()
    if has_labels and len(unlearned) == len(counts):
        if split == VALIDATION:
            raise UserError(
                f"The validation split shares no class with the training split: it has {examples}, "
                f"against {', '.join(learned[:10])}. Label it with the same classes, or "
                "leave it out with data.exclude, and a part of the training split is held out."
            )
        source.warnings.append(
            f"The test split is not scored: it has {examples}, and none of the training classes."
        )
        return False
    if unlearned:
        source.warnings.append(
            f"{len(unlearned)} class(es) of the {split} split have no training images, so "
            f"they cannot be learned and their {sum(counts[name] for name in unlearned)} "
            f"label(s) are left out of the scores: {examples}."
        )
    return True


def _groups_by_pattern(source: Source, config: DataConfig) -> Coded | None:
    if config.group_column:
        raise UserError(
            f"data={config.source} has no columns for data.group_column. Set data.group_pattern "
            "to a regular expression that finds the group in a file's path."
        )
    pattern = config.group_pattern
    if not pattern:
        return None
    return Coded.of(group_of(source.name(index), pattern) for index in range(len(source)))


def group_of(name: str, pattern: str) -> str:
    """What the pattern's groups match in an image's name, or without groups all that it matches."""
    match = re.search(pattern, name)
    if not match:
        raise UserError(f"data.group_pattern={pattern} does not fit {name}.")
    return "/".join(filter(None, match.groups())) or match[0]
