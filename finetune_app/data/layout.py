"""Tell split folders from class folders, and notice a `data.root` at the wrong level."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.runtime.errors import UserError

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
