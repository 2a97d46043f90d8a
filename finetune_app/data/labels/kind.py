"""`Labels`: how a kind of label is read, counted and renamed, and how its classes are settled."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from typing import ClassVar, Self

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, counted, listing, suggestion
from finetune_app.data.labels.table import Column, IgnoredLabels, Table, TableError, named
from finetune_app.data.samples import (
    MAX_CLASSES,
    MAX_IMAGES,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Coded,
    Source,
    check_limit,
)
from finetune_app.data.text import spelling, visible

UNLABELLED = -1

Rows = np.ndarray | list[int] | slice

_QUANTILE_STRATA = 5  # a split of measurements is stratified by fifths
_JSON_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_COLUMN_AND_LABEL = re.compile(r"((?:\\.|[^=\\])*)=?(.*)", re.DOTALL)
# All that tells `sea lion` from `sea_lion` and `sea lion.`.
_PUNCTUATION = re.compile(r"[\u200c\u200d\ufe0f]|\.$|(?<=[^\W\d])[ _-](?=[^\W\d])")


@dataclass(frozen=True)
class Labels(ABC):
    """Each image's targets. A task names the subclass that it learns from as its `label_kind`.

    Unless a subclass says otherwise, they are float32 (images, classes), with NaN where unknown.
    """

    classes: list[str]  # the model's outputs
    targets: np.ndarray

    has_classes: ClassVar[bool] = True
    has_numbers: ClassVar[bool] = False
    min_classes: ClassVar[int] = 0  # that the training images must have
    # Whether an image has a list of labels, which may be empty and which each of its rows adds to.
    are_lists: ClassVar[bool] = False
    # Whether data.ignore_labels leaves out whole images, or single labels.
    ignores_images: ClassVar[bool] = False
    no_column_message: ClassVar[str] = (
        "no column has a usual name for labels: {}. Set data.label_column."
    )

    # Reading

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        """The columns that any file must have these outputs in. Empty if cells can name them."""
        return []

    @classmethod
    @abstractmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        """Which of its columns hold the labels, where nothing says so."""

    @classmethod
    def read(cls, table: Table) -> Self:
        """From a table of just the label columns."""
        known_headers = cls.headers(table.known)
        names = []
        for header in table.header:
            name = visible(header) if table.has_header else f"column {visible(header)}"
            # A column of outputs stays the same one under another spelling of its header.
            matches = named(known_headers, name)
            names.append(known_headers[matches[0]] if matches else name)
        if len(set(names)) < len(names):
            raise TableError(f"two label columns have one name, among {str(names)[:300]}.")
        if not table.config.plain_labels:
            problem = "which is an object. Write only the labels there."
            for column in table.columns:
                column.refuse(_JSON_OBJECT.match, problem)
        return cls._read(table, names)

    @classmethod
    @abstractmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        """`names` has the name by which each column's outputs go."""

    # Counting

    @classmethod
    def numbers_among(cls, classes: Sequence[str]) -> np.ndarray:
        """Which outputs are measurements."""
        return np.full(len(classes), cls.has_numbers)

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.numbers_among(self.classes)

    @property
    def labelled(self) -> np.ndarray:
        """Whether each image has any target. Having none of several labels is one."""
        return ~np.isnan(self.targets).all(1)

    @property
    def unknown_cells(self) -> int:
        return int(np.isnan(self.targets).sum())

    def counts(self, rows: Rows = slice(None)) -> np.ndarray:
        """How many of these images have each class, label or measurement."""
        return np.asarray(self._occurring(rows).sum(0))

    def present(self, rows: Rows = slice(None)) -> dict[str, int]:
        """The counts of the classes that occur."""
        counts = self.counts(rows).tolist()
        return {name: count for name, count in zip(self.classes, counts, strict=True) if count}

    @property
    def strata(self) -> np.ndarray:
        """A number from 0 up for each image. A stratified split takes a share of each number."""
        if self.numbers.all():
            return _quantile_strata(self.targets[:, 0])
        # An image goes by its rarest label.
        flags = (self.targets > 0) & ~self.numbers
        rarity = flags / flags.sum(0).clip(min=1)
        return np.where(rarity.any(1), rarity.argmax(1), len(self.classes))

    def text(self, row: int) -> str:
        """An image's labels as text. Runs store it, to notice that the image was relabelled."""
        parts = []
        for output in np.flatnonzero(self._occurring(row)).tolist():
            name = self.classes[output]
            parts.append(f"{name}={self.targets[row, output]!s}" if self.numbers[output] else name)
        return ", ".join(parts)

    def agree(self, first: int, second: int) -> bool:
        """Whether two rows say the same wherever both say something."""
        return not (np.abs(self.targets[first] - self.targets[second]) > 0).any()

    def doubts(self) -> list[str]:
        """Warnings that these may be labels of another kind."""
        return []

    def _occurring(self, rows: Rows | int) -> np.ndarray:
        """The flags that say yes, and the measurements that are known."""
        targets = self.targets[rows]
        return np.where(self.numbers, ~np.isnan(targets), targets > 0)

    # Changing

    def take(self, rows: Rows) -> Self:
        return replace(self, targets=self.targets[rows])

    def merge(self, first: int, second: int) -> None:
        """Gives the first row the labels that only the second has."""
        self.targets[first] = np.fmax(self.targets[first], self.targets[second])

    def renamed(self, names: dict[str, str], classes: list[str] | None = None) -> Self:
        """Merges classes that get one name, and drops those that get none.

        `classes` is the new order, sorted by default. Those that no class becomes are unknown.
        """
        if classes is None:
            classes = sorted(set(names.values()))
        index_of = {name: index for index, name in enumerate(classes)}
        new_indices = [index_of[names[old]] if old in names else UNLABELLED for old in self.classes]
        return type(self)(classes, self._moved_targets(new_indices, len(classes)))

    def _moved_targets(self, new_indices: list[int], class_count: int) -> np.ndarray:
        targets = np.full((len(self.targets), class_count), np.nan, np.float32)
        for old, new in enumerate(new_indices):
            if new != UNLABELLED:
                targets[:, new] = np.fmax(targets[:, new], self.targets[:, old])
        return targets


def stacked(parts: Sequence[Labels]) -> Labels:
    """One below the other, with the classes of all."""
    names = {name: name for part in parts for name in part.classes}
    parts = [part.renamed(names, list(names)) for part in parts]
    return replace(parts[0], targets=np.concatenate([part.targets for part in parts]))


def _quantile_strata(values: np.ndarray) -> np.ndarray:
    """Unknown values are a stratum of their own."""
    is_unknown = np.isnan(values)
    if is_unknown.all():
        return np.full(len(values), _QUANTILE_STRATA)
    edges = np.quantile(values[~is_unknown], np.arange(1, _QUANTILE_STRATA) / _QUANTILE_STRATA)
    return np.where(is_unknown, _QUANTILE_STRATA, np.searchsorted(edges, values))


# The outputs of several label columns. A column of classes has an output for each, named
# `COLUMN=CLASS`, and a column of numbers has one, named `COLUMN`. So the names alone say which
# outputs belong together.


@dataclass(frozen=True)
class Span:
    """One column's outputs."""

    outputs: slice
    classes: list[str]  # empty for a number


def output_name(column: str, label: str = "") -> str:
    escaped = re.sub(r"[=\\]", r"\\\g<0>", column)
    return f"{escaped}={label}" if label else escaped


def column_and_label(output: str) -> tuple[str, str]:
    escaped, label = _COLUMN_AND_LABEL.findall(output)[0]
    return re.sub(r"\\(.)", r"\1", escaped), label


def spans(outputs: Sequence[str]) -> dict[str, Span]:
    """By column. A column's outputs must be neighbours."""
    by_column = {}
    start = 0
    for column, pairs in groupby(map(column_and_label, outputs), key=lambda pair: pair[0]):
        labels = [label for _, label in pairs]
        stop = start + len(labels)
        by_column[column] = Span(slice(start, stop), [label for label in labels if label])
        start = stop
    return by_column


# A source's classes: one spelling for each, and those that a model has or can learn


def for_training(source: Source, config: DataConfig, known: Sequence[str] = ()) -> Source:
    """With the classes of the training split, and the images that have a label among them.

    The `known` classes of a model to update come first, whether they have images or not.
    """
    check_limit(len(source), MAX_IMAGES, "images")
    check_limit(len(source.classes), MAX_CLASSES, "classes", "Are these the right labels?")
    earlier_warnings = listing(source.warnings)
    labels = _spelled_once(source, config)
    if known:
        names = {name: name for name in labels.classes} | as_in_model(labels.classes, known)
        labels = labels.renamed(names, list(dict.fromkeys(names.values())))

    is_usable = labels.labelled
    unlabelled = np.sum(~is_usable)
    if config.ignore_labels and labels.ignores_images:
        source.notes.append(f"Left out {counted(unlabelled, 'image')} by data.ignore_labels.")
    elif unlabelled:
        source.warnings.append(
            f"Left out {counted(unlabelled, 'image')} whose label is empty or unknown."
        )

    learned = list(labels.present(source.splits == SPLITS.index(TRAIN)))
    if not learned:
        raise UserError(f"Found no labelled images to train on.{earlier_warnings}")
    if len({*learned, *known}) < labels.min_classes:
        raise UserError(
            f"Found only one class, '{min(learned)}'. Training needs two classes or more, each "
            f"in a folder of data.root or named in a label file.{earlier_warnings}"
        )
    learned = list(dict.fromkeys([*known, *learned]))
    if labels.has_classes:
        for split in (VALIDATION, TEST):
            if not _can_be_scored(source, labels, split, learned):
                is_usable &= source.splits != SPLITS.index(split)
        labels = labels.renamed({name: name for name in learned})
    if known:
        classes = list(dict.fromkeys([*known, *labels.classes]))
        labels = labels.renamed({name: name for name in classes}, classes)
    source = replace(source, labels=labels).take(is_usable & labels.labelled)

    source.warnings.extend(source.labels.doubts())
    if unknown := source.labels.unknown_cells:
        marks = "such as NA, or -1 for unsure" if labels.are_lists else "empty or NA"
        note = f"The loss and the scores leave out {counted(unknown, 'unknown cell')} ({marks})."
        source.notes.append(note)
    return with_groups(source, config)


def for_scoring(source: Source, config: DataConfig, classes: Sequence[str]) -> Source:
    """With a trained model's classes in its order, and the images that have a label."""
    labels = _spelled_once(source, replace(config, label_case="keep"))
    names = as_in_model(labels.classes, classes)
    counts = labels.present()
    unknown = {name: count for name, count in counts.items() if name not in names}
    if unknown and len(unknown) == len(counts):
        raise UserError(
            f"The model has no such classes:{listing(unknown)}\nIt knows:{listing(classes)}"
        )
    if unknown:
        noun = "image" if labels.targets.ndim == 1 else "label"
        source.warnings.append(
            f"The scores leave out {counted(sum(unknown.values()), noun)} of classes that the "
            f"model does not know:{listing(unknown)}"
        )

    labels = labels.renamed(names, list(classes))
    if labels.targets.ndim > 1:
        unlabelled = listing(compress(classes, np.isnan(labels.targets).all(0)))
        if unlabelled:
            source.warnings.append(f"The scores leave out what has no labels here:{unlabelled}")
    source = replace(source, labels=labels, unknown_classes=unknown)
    return with_groups(source.take(labels.labelled), config)


def as_in_model(names: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """The model's class for each of these names that stands for one."""
    key_of = _loosest_key(classes)
    class_by_key = {key_of(spelling(name)): name for name in classes}
    keys = {name: key_of(spelling(name)) for name in names}
    return {name: class_by_key[key] for name, key in keys.items() if key in class_by_key}


def _loosest_key(classes: Sequence[str]) -> Callable[[str], str]:
    """The loosest way to compare class names that still tells all of these apart."""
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
            f"In the {split} split, {counted(len(unlearned), 'class', 'have')} no training images, "
            f"so {counted(sum(counts[name] for name in unlearned), 'label', 'are')} left out of "
            f"the scores: {examples}."
        )
    return True


def with_groups(source: Source, config: DataConfig) -> Source:
    return replace(source, groups=source.groups or _groups_by_pattern(source, config))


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
