"""Class folders, with or without split folders above them."""

from pathlib import Path

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.kind import UNLABELLED
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.layout import Folder, check_level, split_folders, split_of
from finetune_app.data.masks import find_masks
from finetune_app.data.samples import (
    MAX_IMAGES,
    TRAIN,
    PackedNames,
    Source,
    refuse_past,
    split_codes,
)
from finetune_app.data.text import normalized
from finetune_app.data.walk import Walker, subfolders
from finetune_app.runtime.errors import UserError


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
