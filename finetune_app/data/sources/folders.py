"""Class folders, with or without split folders above them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.kind import UNLABELLED
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import (
    MAX_IMAGES,
    TEST,
    TRAIN,
    VALIDATION,
    PackedNames,
    Source,
    refuse_past,
    split_codes,
)
from finetune_app.data.sources.walk import Walker, find_masks, subfolders
from finetune_app.data.text import normalized

# Tell split folders from class folders, and notice a `data.root` at the wrong level.


_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_NAMES)})(?![a-z])")
# What archives call their folders, and nobody calls a class.
_NOT_A_CLASS = re.compile(
    r"(.*[ _-])?data ?sets?|data|images?|imgs?|archive|examples?|samples?|previews?|docs?|assets"
)
_LEVELS = 4  # a doubled split folder, a class, and what is in that
_MOST_OF_THE_IMAGES = 0.9


@dataclass
class Folder:
    """The top levels of a tree of images."""

    images: int = 0  # at any depth
    own: int = 0  # in this very folder
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Folder":
        root = cls()
        for path, count in Counter(name.rpartition("/")[0] for name in names).items():
            folder, parts = root, path.split("/") if path else []
            for part in parts[:_LEVELS]:
                folder.images += count
                folder = folder.folders.setdefault(part, cls())
            folder.images += count
            folder.own += count * (len(parts) <= _LEVELS)
        return root


def split_of(name: str) -> str | None:
    """The split that a name such as `Training_set` stands for."""
    return _SPLIT_NAMES.get(re.sub(r"[ _-]?(set|data|images)$", "", name.strip().lower()))


def split_folders(root: Path, tree: Folder) -> dict[str, str]:
    """Each split folder's path from the root, with its split. Empty if the root holds classes."""
    splits = {name: split for name in tree.folders if (split := split_of(name))}
    if TRAIN not in splits.values():
        splits |= _affixed(tree)
    holding_classes = [name for name in splits if tree.folders[name].folders]
    if not holding_classes and len(splits) < len(tree.folders):
        return {}  # `train` beside `bus` and `car` is a class
    if splits and not any(splits[name] == TRAIN for name in holding_classes):
        raise UserError(
            f"{root} has {', '.join(f'{name}/' for name in splits)}, but no train/ with class "
            "folders in it. Put the training classes in train/, or use data=csv if the labels "
            "are in a file."
        )
    return {_past_double(name, tree.folders[name]): split for name, split in splits.items()}


def _affixed(tree: Folder) -> dict[str, str]:
    """`seg_train` and `seg_test` are splits because they differ in nothing but that word."""
    families: dict[str, dict[str, str]] = {}
    for name in tree.folders:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if len(found := _SPLIT_WORD.findall(words)) == 1:
            families.setdefault(_SPLIT_WORD.sub("*", words), {})[name] = _SPLIT_NAMES[found[0]]
    paired = [f for f in families.values() if len(set(f.values())) > 1 and TRAIN in f.values()]
    return paired[0] if len(paired) == 1 else {}


def _past_double(name: str, folder: Folder) -> str:
    """Unzipping `train.zip` into `train/` gives `train/train/`."""
    if len(folder.folders) == 1 and not folder.own:
        [(inner, below)] = folder.folders.items()
        is_double = inner.lower() == name.lower() or (split_of(inner) or "") == split_of(name)
        if is_double or (len(below.folders) > 1 and _NOT_A_CLASS.fullmatch(inner.lower())):
            return f"{name}/{inner}"
    return name


def check_level(root: Path, tree: Folder) -> list[str]:
    """For a root without split folders. Refuses a level that is surely wrong; else warns."""
    folders = {name: folder for name, folder in tree.folders.items() if folder.images}
    holders = {name: _unwrapped(name, folder) for name, folder in folders.items()}
    holders = {name: (path, f) for name, (path, f) in holders.items() if f.folders and not f.own}
    wrappers = [name for name in holders if _NOT_A_CLASS.fullmatch(name.lower())]
    if len(holders) > 1 and not wrappers:
        return _warn_if_alike(folders) if len(holders) == len(folders) else []
    if not holders:
        return []
    name = max(wrappers or holders, key=lambda name: folders[name].images)
    path, holder = holders[name]
    finding = f"{root / path} holds only folders, such as {next(iter(holder.folders))}/"
    advice = f"If those are the classes or splits, set data.root={root / path}"
    if (
        len(folders) == 1
        or any(_NOT_A_CLASS.fullmatch(other.lower()) for other in folders)
        or len({split_of(inner) for inner in holder.folders} - {None}) > 1
    ):
        raise UserError(
            f"data.root seems too high: {finding}. {advice}. If {name} is a class, move an image "
            "directly into it."
        )
    if holder.images >= _MOST_OF_THE_IMAGES * tree.images:
        return [f"data.root may be too high: {finding}. {advice}."]
    return []


def _unwrapped(path: str, folder: Folder) -> tuple[str, Folder]:
    """Go down through folders that hold one folder and nothing else."""
    while len(folder.folders) == 1 and not folder.own:
        [(inner, folder)] = folder.folders.items()
        path = f"{path}/{inner}"
    return path, folder


def _warn_if_alike(folders: dict[str, Folder]) -> list[str]:
    """Split folders with unusual names would pass for classes."""
    first, *others = (folder.folders.keys() for folder in folders.values())
    if len(first) < 2 or any(found != first for found in others):
        return []
    advice = "If those are the real classes, name the folders above them train and val."
    if all(map(split_of, first)):
        advice = "Split folders count only above the classes, so these are mixed and split anew."
    names = ", ".join(list(folders)[:10])
    return [f"The classes {names} all hold the same folders, such as {min(first)}/. {advice}"]


# Class folders, with or without split folders above them.


def list_images(root: Path) -> Source:
    """The images under a folder without their masks, or one file. None has a label."""
    walker = Walker()
    names = list(walker.names(root)) if root.is_dir() else [""]
    masks = find_masks(root, names)[0]
    warnings = [f"Left out {len(masks)} mask(s), such as {root / min(masks)}."] if masks else []
    kept, count = (name for name in names if name not in masks), len(names) - len(masks)
    splits, labels = np.zeros(count, np.int8), OneClass([], np.full(count, UNLABELLED, np.int8))
    return Source(
        PackedNames(kept), splits, labels, root=root, warnings=warnings + walker.warnings()
    )


def list_class_folders(root: Path, config: DataConfig) -> Source:
    walker = Walker(config)
    names = list(walker.names(root))
    refuse_past(len(names), MAX_IMAGES, f"images under {root}")
    masks, warnings = find_masks(root, names)
    names = [name for name in names if name not in masks]
    tree = Folder.of(names)
    splits = split_folders(root, tree)
    if not splits:
        warnings += check_level(root, tree)
        looking_like_splits = filter(split_of, tree.folders)
        warnings += [
            f"{root / n} is taken as a class, not as a split." for n in looking_like_splits
        ]

    prefixes = {f"{folder}/": split for folder, split in splits.items()} or {"": TRAIN}
    kept, labels, kept_splits, missing = [], [], [], []
    beside: list[str] = []
    loose: list[str] = []
    for name in names:
        prefix = next(filter(name.startswith, prefixes), None)
        label, inside, _ = name[len(prefix or "") :].partition("/")
        if prefix is None or not inside:
            (beside if prefix is None else loose).append(name)
        elif name in walker.broken_links:
            missing.append(f"{name} (a broken link)")
        else:
            kept.append(name)
            labels.append(normalized(label))
            kept_splits.append(prefixes[prefix])
    if beside and len(splits) == 1:
        [train] = splits
        raise UserError(
            f"{root} has images beside {train}/, which could be a split or a class. For the "
            f"split, set data.root={root / train}; for a class, flatten its subfolders."
        )
    for unused, where in (
        (beside, "beside the split folders"),
        (loose, "outside any class folder"),
    ):
        if unused:
            warnings.append(f"Left out {len(unused)} image(s) {where}, such as {root / unused[0]}.")
    warnings += _empty_folders(root, tree, list(prefixes), walker) + walker.warnings()

    read = ", ".join(f"{folder}/ as {split}" for folder, split in splits.items())
    return Source(
        PackedNames(kept),
        split_codes(kept_splits),
        OneClass.of(labels),
        root=root,
        # Two folders side by side were made on purpose.
        deliberate=frozenset(n for n, s in zip(labels, kept_splits, strict=True) if s == TRAIN),
        missing=missing,
        warnings=warnings,
        notes=[] if all(map(split_of, splits)) else [f"Reading the split folders {read}."],
    )


def _empty_folders(root: Path, tree: Folder, prefixes: list[str], walker: Walker) -> list[str]:
    warnings = []
    for prefix in prefixes:
        folder = tree
        for part in prefix.split("/")[:-1]:
            folder = folder.folders[part]
        for name in subfolders(root / prefix):
            if name not in folder.folders and not walker.excluded.fit(prefix + name):
                warnings.append(f"{root / prefix / name} holds no images.")
    return warnings[:10]
