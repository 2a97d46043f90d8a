"""Settle a listing's classes: one spelling for each, and only those that can be learned."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.outputs import by_column, spans
from finetune_app.data.samples import (
    COLUMNS,
    MAX_CLASSES,
    MAX_IMAGES,
    NUMBERS,
    ONE,
    SEVERAL,
    SPLITS,
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    Coded,
    Found,
    Listing,
    Source,
    number_outputs,
    occurring,
    refuse_past,
    visible,
)
from finetune_app.runtime.errors import UserError, listing, suggestion

# All that tells `sea lion` from `sea_lion` and `sea lion.`.
_NO_MATTER = re.compile(r"[\u200c\u200d\ufe0f]|\.$|(?<=[^\W\d])[ _-](?=[^\W\d])")


@dataclass
class Labels:
    """A listing's classes and targets while they are being settled."""

    kind: str
    classes: list[str]
    targets: np.ndarray
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def labelled(self) -> np.ndarray:
        """Whether each image has any target. Having none of several labels is one."""
        if self.kind == ONE:
            return self.targets != UNLABELLED
        return ~np.isnan(self.targets).all(1)

    def counts(self, rows: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """Of the classes that occur."""
        targets = self.targets[rows]
        if self.kind == ONE:
            counts = np.bincount(targets[targets != UNLABELLED], minlength=len(self.classes))
        else:
            counts = occurring(targets, number_outputs(self.kind, self.classes)).sum(0)
        return {name: n for name, n in zip(self.classes, counts.tolist(), strict=True) if n}

    def rename(self, names: dict[str, str], classes: list[str] | None = None) -> None:
        """Merges classes that get one name, drops those that get none, adds unknown ones."""
        if self.kind == COLUMNS:  # whose order is that of the columns, and of their grades
            kept = dict.fromkeys(names[old] for old in self.classes if old in names)
            classes = by_column(list(kept) if classes is None else classes)
        classes = sorted(set(names.values())) if classes is None else classes
        numbers = {name: number for number, name in enumerate(classes)}
        places = [numbers[names[old]] if old in names else UNLABELLED for old in self.classes]
        if self.kind == ONE:
            self.targets = np.array([*places, UNLABELLED])[self.targets]
        else:
            before = self.targets
            self.targets = np.full((len(before), len(classes)), np.nan, np.float32)
            for old, new in enumerate(places):
                if new != UNLABELLED:
                    self.targets[:, new] = np.fmax(self.targets[:, new], before[:, old])
        self.classes = classes
        for span in spans(classes).values() if self.kind == COLUMNS else ():
            if span.classes:  # a cell is one of the column's classes, or else unknown
                block = self.targets[:, span.outputs]
                block[:] = np.where((block > 0).any(1, keepdims=True), block > 0, np.nan)


def joined_labels(parts: list[Labels]) -> Labels:
    """One below the other, with the classes of all."""
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    for part in parts:
        part.rename({name: name for name in part.classes}, classes)
    return replace(parts[0], targets=np.concatenate([part.targets for part in parts]))


def spelling(name: str) -> str:
    """The name as it looks. pandas writes 1 as 1.0 once its column has had a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", visible(name) or name)


def spelled_once(found: Listing, kind: str, config: DataConfig) -> Labels:
    """The labels without the ignored ones, and with one spelling for each."""
    labels = Labels(kind, found.classes, found.targets)
    if kind == NUMBERS:
        return labels
    looks = {name: spelling(name) for name in found.classes}
    spellings, ignored = Counter(looks.values()), set(map(spelling, config.ignore_labels))
    if kind == COLUMNS:  # the cells that hold them have been read as unknown
        ignored = set()
    for name in sorted(ignored - {"", *spellings}):
        nearest = suggestion(name, list(spellings)[:1000])
        labels.warnings.append(f"No image has the label '{name}' of data.ignore_labels. {nearest}")
    # A label that is always spelled one way keeps that spelling.
    names = {n: own if spellings[own] > 1 else n for n, own in looks.items() if own not in ignored}
    labels.rename(names, list(dict.fromkeys(names.values())))

    counts, usual, firsts, pairs = labels.counts(), dict[str, str](), dict[str, str](), []
    for name in sorted(counts, key=lambda name: -counts[name]):
        # `Cat` and `cat` are mostly one class typed twice, but `A` and `a` can be two.
        first = usual.setdefault(spelling(name).casefold(), name)
        if first != name and config.label_case == "check" and not {first, name} <= found.deliberate:
            raise UserError(
                f"The labels '{first}' and '{name}' differ only in letter case. Set "
                "data.label_case=merge if they are one class, or data.label_case=keep."
            )
        outline = _NO_MATTER.sub("", unicodedata.normalize("NFKC", name)).casefold()
        if first == name != firsts.setdefault(outline, name):
            pairs.append(f"{firsts[outline]!r} and {name!r}")
    if config.label_case == "merge":
        labels.rename({name: usual[spelling(name).casefold()] for name in counts})
    if pairs:
        labels.warnings.append(f"Some labels look alike, but count as two:{listing(pairs)}")
    return labels


def settle(found: Found, kind: str, config: DataConfig) -> Source:
    given = found.listing
    refuse_past(len(given.splits), MAX_IMAGES, "images")
    refuse_past(len(given.classes), MAX_CLASSES, "classes", "Are these the right labels?")
    labels = spelled_once(given, kind, config)
    in_split = {split: given.splits == code for code, split in enumerate(SPLITS)}
    notes, usable = list(given.notes), labels.labelled
    if config.ignore_labels and kind in (ONE, NUMBERS):
        notes.append(f"Left out {np.count_nonzero(~usable)} image(s) by data.ignore_labels.")
    elif not usable.all():
        labels.warnings.append(f"Left out {np.count_nonzero(~usable)} image(s) that have no label.")
    learned = labels.counts(in_split[TRAIN])
    if not learned:
        raise UserError(f"Found no labelled images to train on.{listing(given.warnings)}")
    if kind == ONE and len(learned) == 1:
        raise UserError(
            f"Found only one class, '{min(learned)}'. Training needs two classes or more, each "
            f"in a folder of data.root or named in a label file.{listing(given.warnings)}"
        )
    if kind != NUMBERS:
        usable &= ~_without_real_labels(labels, learned, in_split)
        labels.rename({name: name for name in learned})
    rows = np.flatnonzero(usable & labels.labelled)
    targets = labels.targets[rows].astype(np.int64 if kind == ONE else np.float32, copy=False)
    if kind == SEVERAL and len(labels.classes) > 1 and (targets.sum(1) == 1).all():
        labels.warnings.append(
            "Every image has exactly one label. Use task=single_label, or set "
            "data.label_separator if the cells hold lists."
        )
    cells = [span.outputs.start for span in spans(labels.classes).values() if kind == COLUMNS]
    if unknown := np.count_nonzero(np.isnan(targets[:, cells] if cells else targets)):
        marks = "such as NA, or -1 for unsure" if kind == SEVERAL else "empty or NA"
        notes.append(f"The loss and the scores leave out {unknown:,} unknown cell(s) ({marks}).")
    groups, warnings = _groups(given, rows, config), given.warnings + labels.warnings
    return Source(
        found, kind, rows, given.splits[rows], labels.classes, targets, groups, warnings, notes
    )


def _without_real_labels(
    labels: Labels, learned: dict[str, int], in_split: dict[str, np.ndarray]
) -> np.ndarray:
    """The images of a test split that has none of the training classes."""
    unscored = np.zeros_like(in_split[TEST])
    for split in (VALIDATION, TEST):
        counts = labels.counts(in_split[split])
        strangers = [name for name in counts if name not in learned]
        some = ", ".join(strangers[:10]) or "no labels"
        if len(strangers) < len(counts) or not (in_split[split] & labels.labelled).any():
            if strangers:
                labels.warnings.append(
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
            unscored = in_split[TEST]
            labels.warnings.append(
                f"The test split is not scored: it has {some}, and none of the training classes."
            )
    return unscored


def _groups(given: Listing, rows: np.ndarray, config: DataConfig) -> Coded | None:
    if config.group_column and not given.groups:
        raise UserError(
            f"data={config.source} has no columns for data.group_column. Set data.group_pattern "
            "to a regular expression that finds the group in a file's path."
        )
    if given.groups:
        return Coded(given.groups.values, given.groups.codes[rows])
    if not config.group_pattern:
        return None
    return Coded.of(group_of(given.names[row], config.group_pattern) for row in rows.tolist())


def group_of(name: str, pattern: str) -> str:
    if not (match := re.search(pattern, name)):
        raise UserError(f"data.group_pattern={pattern} does not fit {name}.")
    return "/".join(filter(None, match.groups())) or match[0]
