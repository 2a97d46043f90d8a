"""Settle a listing's classes: one spelling for each, and only those that can be learned."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.samples import (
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
    refuse_past,
    visible,
)
from finetune_app.runtime.errors import UserError, listing, suggestion


@dataclass
class Labels:
    """A listing's classes and targets while they are being settled."""

    kind: str
    classes: list[str]
    targets: np.ndarray
    warnings: list[str] = field(default_factory=list)

    @property
    def labelled(self) -> np.ndarray:
        """Whether each image has a target. Having none of several labels is one."""
        if self.kind == ONE:
            return self.targets != UNLABELLED
        return ~np.isnan(self.targets).any(1)

    def counts(self, rows: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """Of the classes that occur."""
        targets = self.targets[rows]
        if self.kind == ONE:
            counts = np.bincount(targets[targets != UNLABELLED], minlength=len(self.classes))
        else:
            counts = (targets > 0).sum(0)
        return {name: n for name, n in zip(self.classes, counts.tolist(), strict=True) if n}

    def rename(self, names: dict[str, str], classes: list[str] | None = None) -> None:
        """Classes that get one name are merged, and those that get none are dropped."""
        classes = sorted(set(names.values())) if classes is None else classes
        numbers = {name: number for number, name in enumerate(classes)}
        places = [numbers[names[old]] if old in names else UNLABELLED for old in self.classes]
        if self.kind == ONE:
            self.targets = np.array([*places, UNLABELLED])[self.targets]
        else:
            before = self.targets
            least = -np.inf if self.kind == NUMBERS else 0
            self.targets = np.full((len(before), len(classes)), least, before.dtype)
            for old, new in enumerate(places):
                if new != UNLABELLED:
                    self.targets[:, new] = np.maximum(self.targets[:, new], before[:, old])
        self.classes = classes


def spelled_once(found: Listing, kind: str, config: DataConfig) -> Labels:
    """The labels without the ignored ones, and with one spelling for each."""
    labels = Labels(kind, found.classes, found.targets)
    if kind == NUMBERS:
        return labels
    looks = {name: visible(name) or name for name in found.classes}
    # pandas writes the class 1 as 1.0 once its column has had a gap.
    whole = {look for look in looks.values() if look.lstrip("-").isdecimal()}
    looks |= {n: look[:-2] for n, look in looks.items() if look[-2:] == ".0" and look[:-2] in whole}
    spellings = Counter(looks.values())
    ignored = set(map(visible, config.ignore_labels))
    for name in sorted(ignored - {"", *spellings}):
        nearest = suggestion(name, list(spellings)[:1000])
        labels.warnings.append(f"No image has the label '{name}' of data.ignore_labels. {nearest}")
    # A label that is always spelled one way keeps that spelling.
    names = {
        n: look if spellings[look] > 1 else n for n, look in looks.items() if look not in ignored
    }
    labels.rename(names)

    # `Cat` and `cat` are mostly one class typed twice, but `A` and `a` can be two.
    counts, usual = labels.counts(), dict[str, str]()
    in_order = dict.fromkeys(name for name in names.values() if name in counts)
    for name in sorted(in_order, key=lambda name: -counts[name]):
        first = usual.setdefault(looks.get(name, name).casefold(), name)
        if first != name and config.label_case == "check" and not {first, name} <= found.deliberate:
            raise UserError(
                f"The labels '{first}' and '{name}' differ only in letter case. Set "
                "data.label_case=merge if they are one class, or data.label_case=keep."
            )
    if config.label_case == "merge":
        labels.rename({name: usual[looks.get(name, name).casefold()] for name in counts})
    labels.warnings += _look_alikes(list(usual.values()))
    return labels


def _look_alikes(classes: list[str]) -> list[str]:
    """Such as `sea lion`, `sea_lion` and `sea lion.`."""
    firsts: dict[str, str] = {}
    pairs = []
    for name in classes:
        key = re.sub(r"[\u200c\u200d\ufe0f]|\.$", "", unicodedata.normalize("NFKC", name))
        first = firsts.setdefault(re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])", "", key).casefold(), name)
        if first != name:
            pairs.append(f"{first!r} and {name!r}")
    return [f"Some labels look alike, but count as two:{listing(pairs)}"] if pairs else []


def settle(found: Found, kind: str, config: DataConfig) -> Source:
    given = found.listing
    refuse_past(len(given.splits), MAX_IMAGES, "images")
    refuse_past(len(given.classes), MAX_CLASSES, "classes", "Are these the right labels?")
    labels = spelled_once(given, kind, config)
    in_split = {split: given.splits == code for code, split in enumerate(SPLITS)}
    notes, usable = list(given.notes), labels.labelled
    if config.ignore_labels and kind != SEVERAL:
        notes.append(f"Left out {np.count_nonzero(~usable)} image(s) by data.ignore_labels.")
    elif not usable.all():
        labels.warnings.append(f"Left out {np.count_nonzero(~usable)} image(s) that have no label.")
    if kind != NUMBERS:
        learned = labels.counts(in_split[TRAIN])
        _refuse_too_few(list(learned), kind, given.warnings)
        usable &= ~_without_real_labels(labels, learned, in_split)
        labels.rename({name: name for name in learned})
    rows = np.flatnonzero(usable & labels.labelled)
    if not in_split[TRAIN][rows].any():
        raise UserError(f"Found no labelled images to train on.{listing(given.warnings)}")
    targets = labels.targets[rows].astype(np.int64 if kind == ONE else np.float32, copy=False)
    if kind == SEVERAL and len(labels.classes) > 1 and (targets.sum(1) == 1).all():
        labels.warnings.append(
            "Every image has exactly one label. Use task=single_label, or set "
            "data.label_separator if the cells hold lists."
        )
    groups, warnings = _groups(given, rows, config), given.warnings + labels.warnings
    return Source(
        found, kind, rows, given.splits[rows], labels.classes, targets, groups, warnings, notes
    )


def _refuse_too_few(classes: list[str], kind: str, warnings: list[str]) -> None:
    if kind == SEVERAL and not classes:
        raise UserError(f"No training image has any label.{listing(warnings)}")
    if kind == ONE and len(classes) < 2:
        what = f"only one class, '{classes[0]}'" if classes else "no labelled images"
        raise UserError(
            f"Found {what}. Training needs two classes or more: data.root should hold a folder "
            f"for each, or a label file should name them.{listing(warnings)}"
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
    pattern = re.compile(config.group_pattern)

    def group(name: str) -> str:
        if not (match := pattern.search(name)):
            raise UserError(f"data.group_pattern={config.group_pattern} does not fit {name}.")
        return "/".join(filter(None, match.groups())) or match[0]

    return Coded.of(group(given.names[row]) for row in rows.tolist())
