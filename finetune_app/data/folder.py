"""Class folders, with or without split folders above them."""

import re
from pathlib import Path

from finetune_app.data.samples import SPLIT_NAMES, TRAIN, Listing, Sample, normalized
from finetune_app.data.walk import Walker, entries
from finetune_app.runtime.errors import UserError


def list_folder(root: Path) -> Listing:
    listing, walker = Listing(), Walker()
    splits = _split_folders(root)
    if splits:
        beside = [path for path in entries(root) if path not in splits]
        _warn_unused(listing, walker, beside, "beside the split folders")
        if len(splits) == 1 and listing.warnings:
            [train] = splits
            raise UserError(
                f"{root} has images beside {train.name}/, which could be a split or a class. For "
                f"the split, set data.root={train}; for a class, flatten its subfolders."
            )
    for folder, split in (splits or {root: TRAIN}).items():
        found = entries(folder)
        loose = [path for path in found if not path.is_dir()]
        _warn_unused(listing, walker, loose, "outside any class folder")
        for class_folder in filter(Path.is_dir, found):
            paths = list(walker.images(class_folder))
            if not paths:
                listing.warnings.append(f"{class_folder} holds no images.")
            if not splits and _word(class_folder) in SPLIT_NAMES:
                listing.warnings.append(f"{class_folder} is taken as a class, not as a split.")
            label = normalized(class_folder.name)
            for path in paths:
                name = path.relative_to(root).as_posix()
                if path.exists():
                    listing.samples.append(Sample(name, label, split))
                else:
                    listing.missing.append(f"{name} (a broken link)")
    if not splits:
        _warn_if_one_level_too_high(listing)
    listing.warnings += walker.warnings()
    return listing


def _split_folders(root: Path) -> dict[Path, str]:
    folders = [path for path in entries(root) if path.is_dir()]
    splits = {path: SPLIT_NAMES[name] for path in folders if (name := _word(path)) in SPLIT_NAMES}
    holding_classes = [path for path in splits if any(map(Path.is_dir, entries(path)))]
    if not holding_classes and len(splits) < len(folders):
        return {}  # `train` beside `bus` and `car` is a class
    if splits and not any(splits[path] == TRAIN for path in holding_classes):
        raise UserError(
            f"{root} has {', '.join(f'{path.name}/' for path in splits)}, but no train/ with class "
            "folders in it. Put the training classes in train/, or use data=csv if the labels "
            "are in a file."
        )
    return splits


def _word(path: Path) -> str:
    """`Training_set` -> `training`."""
    return re.sub(r"[ _-]?(set|data|images)$", "", path.name.strip().lower())


def _warn_if_one_level_too_high(listing: Listing) -> None:
    """Split folders with unusual names would pass for classes."""
    inside: dict[str, set[str]] = {}
    for sample in listing.samples:
        inside.setdefault(sample.label, set()).add("/".join(sample.name.split("/")[1:-1][:1]))
    first, *others = inside.values() or [set()]
    if others and len(first) > 1 and "" not in first and all(found == first for found in others):
        listing.warnings.append(
            f"The classes {', '.join(inside)} all hold the same folders, such as {min(first)}/. "
            "If those are the real classes, name the folders above them train and val."
        )


def _warn_unused(listing: Listing, walker: Walker, paths: list[Path], where: str) -> None:
    images = [image for path in paths for image in walker.images(path)]
    if images:
        listing.warnings.append(f"Left out {len(images)} image(s) {where}, such as {images[0]}.")
