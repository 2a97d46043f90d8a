"""Class folders, with or without split folders above them.

This tells split folders from class folders, and notices a `data.root` at the wrong level.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, counted
from finetune_app.data.labels.from_names import NUMBERED_NAME, classes_in_names
from finetune_app.data.labels.kind import UNLABELLED
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import (
    MAX_IMAGES,
    TEST,
    TRAIN,
    VALIDATION,
    PackedNames,
    Source,
    check_limit,
    split_codes,
)
from finetune_app.data.sources.walk import Walker, find_masks, subfolders
from finetune_app.data.text import normalized

_SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
    "testing": TEST,
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_NAMES)})(?![a-z])")
# What archives call their folders, and nobody calls a class.
_GENERIC_NAME = re.compile(
    r"(.*[ _-])?data ?sets?|data|images?|imgs?|archive|examples?|samples?|previews?|docs?|assets"
)
_LABEL_FILE = re.compile(r"(?!sample).*\.(csv|tsv|jsonl?|xlsx?)", re.I)  # no sample submission
# Enough for a doubled split folder, a class, and what is in that.
_TREE_DEPTH = 4
# A folder of folders that holds this share of the images is more likely the root than a class.
_LIKELY_ROOT_SHARE = 0.9
_MAX_FOLDERS_NAMED = 10


class LabelsInNames(UserError):
    """The training images lie in one folder, and their names look like classes."""

    def __init__(self, folder: Path, classes: Sequence[str], is_plain: bool) -> None:
        self.classes = classes
        self.is_plain = is_plain  # whether nothing else could be meant
        names = ", ".join(classes[:_MAX_FOLDERS_NAMED])
        self.warning = (
            f"{folder} has no class folders, so the classes are taken from its files' names: "
            f"{names}. data.label_pattern sets how."
        )
        override = shlex.quote(f"data.label_pattern={NUMBERED_NAME}")
        super().__init__(
            f"{folder} has no class folders, but its files are named for {names}. To learn those, "
            f"set {override}, or name a label file with data=csv data.labels=."
        )


def list_class_folders(root: Path, config: DataConfig) -> Source:
    walker = Walker(config.exclude)
    names = list(walker.names(root))
    check_limit(len(names), MAX_IMAGES, f"images under {root}")
    masks, warnings = find_masks(root, names)
    names = [name for name in names if name not in masks]
    tree = _Folder.of(names)
    _check_for_labels_in_names(root, tree, names)
    split_folders = _split_folders(root, tree)
    if split_folders:
        prefixes = {f"{folder}/": split for folder, split in split_folders.items()}
    else:
        prefixes = {"": TRAIN}
        warnings += _check_root_level(root, tree)
        for folder in filter(split_of, tree.subfolders):
            warnings.append(f"{root / folder} is taken as a class, not as a split.")

    images = []
    labels = []
    splits = []
    missing = []
    outside_splits = []
    outside_classes = []
    for name in names:
        prefix = next(filter(name.startswith, prefixes), None)
        if prefix is None:
            outside_splits.append(name)
            continue
        label, slash, _ = name.removeprefix(prefix).partition("/")
        if not slash:
            outside_classes.append(name)
        elif name in walker.broken_links:
            missing.append(f"{name} (a broken link)")
        else:
            images.append(name)
            labels.append(normalized(label))
            splits.append(prefixes[prefix])

    if outside_splits and len(split_folders) == 1:
        [train] = split_folders
        raise UserError(
            f"{root} has images beside {train}/, which could be a split or a class. For the "
            f"split, set data.root={root / train}; for a class, flatten its subfolders."
        )
    warnings += _left_out(root, outside_splits, "beside the split folders")
    warnings += _left_out(root, outside_classes, "outside any class folder")
    warnings += _empty_folders(root, tree, prefixes, walker)
    warnings += walker.warnings()
    notes = []
    if not all(split_of(folder) for folder in split_folders):
        meanings = ", ".join(f"{folder}/ as {split}" for folder, split in split_folders.items())
        notes.append(f"Reading the split folders {meanings}.")

    # Two folders side by side were made on purpose, however alike their names are.
    training_classes = frozenset(
        label for label, split in zip(labels, splits, strict=True) if split == TRAIN
    )
    return Source(
        name_row=PackedNames(images),
        splits=split_codes(splits),
        labels=OneClass.of(labels),
        root=root,
        deliberate=training_classes,
        missing=missing,
        warnings=warnings,
        notes=notes,
    )


def list_images(root: Path) -> Source:
    """The images under a folder without their masks, or one file. None has a label."""
    walker = Walker()
    names = list(walker.names(root)) if root.is_dir() else [""]
    masks, _ = find_masks(root, names)
    warnings = walker.warnings()
    if masks:
        warnings.insert(0, f"Left out {counted(len(masks), 'mask')}, such as {root / min(masks)}.")
    source = unlabelled_source([name for name in names if name not in masks])
    return replace(source, root=root, warnings=warnings)


def unlabelled_source(names: Sequence[str]) -> Source:
    return Source(
        name_row=PackedNames(names),
        splits=np.zeros(len(names), np.int8),
        labels=OneClass([], np.full(len(names), UNLABELLED, np.int8)),
    )


def split_of(name: str) -> str | None:
    """The split that a name such as `Training_set` stands for."""
    return _SPLIT_NAMES.get(re.sub(r"[ _-]?(set|data|images)$", "", name.strip().lower()))


def split_named_in(folder: str) -> str | None:
    """Also for such names as `test1` and `seg_train`, which alone could be classes."""
    words = _SPLIT_WORD.findall(folder.lower())
    return split_of(folder) or (_SPLIT_NAMES[words[0]] if len(words) == 1 else None)


@dataclass
class _Folder:
    """The top levels of a tree of images."""

    total_images: int = 0  # at any depth
    direct_images: int = 0  # in this very folder
    subfolders: dict[str, "_Folder"] = field(default_factory=dict)

    @classmethod
    def of(cls, names: Iterable[str]) -> "_Folder":
        root = cls()
        for path, count in Counter(name.rpartition("/")[0] for name in names).items():
            parts = path.split("/") if path else []
            folder = root
            for part in parts[:_TREE_DEPTH]:
                folder.total_images += count
                folder = folder.subfolders.setdefault(part, cls())
            folder.total_images += count
            if len(parts) <= _TREE_DEPTH:
                folder.direct_images += count
        return root

    @property
    def wraps_one_folder(self) -> bool:
        return len(self.subfolders) == 1 and not self.direct_images


def _check_for_labels_in_names(root: Path, tree: _Folder, names: Sequence[str]) -> None:
    """As in Kaggle's `train/cat.0.jpg` beside `test1/`, which would pass for two classes."""
    if not all(map(split_named_in, tree.subfolders)):
        return
    training = [name for name in tree.subfolders if split_named_in(name) == TRAIN]
    if tree.subfolders and len(training) != 1:
        return
    folder = ""
    if training:
        folder, inner = _unwrapped(training[0], tree.subfolders[training[0]])
        if inner.subfolders:
            return
        names = [name for name in names if name.startswith(f"{folder}/")]
    if classes := classes_in_names(names):
        has_label_file = any(_LABEL_FILE.fullmatch(path.name) for path in root.iterdir())
        raise LabelsInNames(root / folder, classes, bool(training) and not has_label_file)


def _split_folders(root: Path, tree: _Folder) -> dict[str, str]:
    """Each split folder's path from the root, with its split. Empty if the root holds classes."""
    splits = {}
    for name in tree.subfolders:
        if split := split_of(name):
            splits[name] = split
    if TRAIN not in splits.values():
        splits |= _affixed_splits(tree)
    with_classes = [name for name in splits if tree.subfolders[name].subfolders]
    has_other_names = not all(map(split_named_in, tree.subfolders))
    is_pair = TRAIN in splits.values() and len(set(map(split_named_in, tree.subfolders))) > 1
    if not with_classes and len(splits) < len(tree.subfolders) and (has_other_names or not is_pair):
        return {}  # `train` beside `bus` and `car` is a class
    if splits and not any(splits[name] == TRAIN for name in with_classes):
        raise UserError(
            f"{root} has {', '.join(f'{name}/' for name in splits)}, but no train/ with class "
            "folders in it. Put the training classes in train/, or use data=csv if the labels "
            "are in a file, or data.label_pattern if they are in the images' names."
        )
    return {_path_to_classes(name, tree.subfolders[name]): split for name, split in splits.items()}


def _affixed_splits(tree: _Folder) -> dict[str, str]:
    """`seg_train` and `seg_test` are splits because they differ in nothing but that word."""
    splits_by_pattern: dict[str, dict[str, str]] = {}
    for name in tree.subfolders:
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        words = _SPLIT_WORD.findall(snake_case)
        if len(words) == 1:
            pattern = _SPLIT_WORD.sub("*", snake_case)
            splits_by_pattern.setdefault(pattern, {})[name] = _SPLIT_NAMES[words[0]]
    candidates = [
        splits
        for splits in splits_by_pattern.values()
        if TRAIN in splits.values() and len(set(splits.values())) > 1
    ]
    return candidates[0] if len(candidates) == 1 else {}


def _path_to_classes(name: str, split_folder: _Folder) -> str:
    """Unzipping `train.zip` into `train/` gives `train/train/`, or `train/images/`."""
    if not split_folder.wraps_one_folder:
        return name
    [(inner_name, inner)] = split_folder.subfolders.items()
    split = split_of(name)
    is_doubled = inner_name.lower() == name.lower() or (split and split_of(inner_name) == split)
    if is_doubled or (len(inner.subfolders) > 1 and is_generic(inner_name)):
        return f"{name}/{inner_name}"
    return name


def _check_root_level(root: Path, tree: _Folder) -> list[str]:
    """For a root without split folders. Refuses a level that is surely wrong, and else warns."""
    folders = tree.subfolders
    # The folders that hold only folders, once any wrappers are skipped. Each may be the real root.
    containers = {}
    for name, folder in folders.items():
        path, inner = _unwrapped(name, folder)
        if inner.subfolders and not inner.direct_images:
            containers[name] = (path, inner)
    if not containers:
        return []
    generic = [name for name in containers if is_generic(name)]
    if len(containers) > 1 and not generic:
        return _warn_of_same_subfolders(folders) if len(containers) == len(folders) else []

    name = max(generic or containers, key=lambda name: folders[name].total_images)
    path, container = containers[name]
    finding = f"{root / path} holds only folders, such as {next(iter(container.subfolders))}/"
    advice = f"If those are the classes or splits, set data.root={root / path}"
    inner_splits = {split_of(inner) for inner in container.subfolders} - {None}
    if len(folders) == 1 or any(map(is_generic, folders)) or len(inner_splits) > 1:
        raise UserError(
            f"data.root seems too high: {finding}. {advice}. If {name} is a class, move an image "
            "directly into it."
        )
    if container.total_images >= _LIKELY_ROOT_SHARE * tree.total_images:
        return [f"data.root may be too high: {finding}. {advice}."]
    return []


def is_generic(name: str) -> bool:
    return bool(_GENERIC_NAME.fullmatch(name.lower()))


def _unwrapped(path: str, folder: _Folder) -> tuple[str, _Folder]:
    """Go down through folders that hold one folder and nothing else."""
    while folder.wraps_one_folder:
        [(name, folder)] = folder.subfolders.items()
        path = f"{path}/{name}"
    return path, folder


def _warn_of_same_subfolders(classes: dict[str, _Folder]) -> list[str]:
    """Split folders with unusual names would pass for classes."""
    first, *others = [set(folder.subfolders) for folder in classes.values()]
    if len(first) < 2 or any(other != first for other in others):
        return []
    if all(split_of(name) for name in first):
        advice = "Split folders count only above the classes, so these are mixed and split anew."
    else:
        advice = "If those are the real classes, name the folders above them train and val."
    names = ", ".join(list(classes)[:_MAX_FOLDERS_NAMED])
    return [f"The classes {names} all hold the same folders, such as {min(first)}/. {advice}"]


def _left_out(root: Path, names: list[str], where: str) -> list[str]:
    if not names:
        return []
    return [f"Left out {counted(len(names), 'image')} {where}, such as {root / names[0]}."]


def _empty_folders(root: Path, tree: _Folder, prefixes: Iterable[str], walker: Walker) -> list[str]:
    """Warnings of the class folders that hold no images."""
    warnings = []
    for prefix in prefixes:
        folder = tree
        for part in prefix.split("/")[:-1]:
            folder = folder.subfolders[part]
        for name in subfolders(root / prefix):
            if name not in folder.subfolders and not walker.excluded.fit(prefix + name):
                warnings.append(f"{root / prefix / name} holds no images.")
    return warnings[:_MAX_FOLDERS_NAMED]
