"""Image files, labelled by their folders or by label files."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.config import Config, DataConfig
from finetune_app.data.folder import list_class_folders, list_images
from finetune_app.data.formats import read_file
from finetune_app.data.label_file import label_paths, list_label_files
from finetune_app.data.more_labels import with_more_labels
from finetune_app.data.samples import MAX_IMAGES, ONE, Found, Listing, PackedNames, refuse_past
from finetune_app.data.sources.archive import is_archive, unpacked
from finetune_app.data.sources.turns import in_turns
from finetune_app.data.walk import existing_folder
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.world import World


def find_in_folders(config: Config, world: World, label_kind: str) -> Found:
    named, cache = (Path(str(path)).expanduser() for path in (config.data.root, config.cache.dir))
    if world.on_main(lambda: is_archive(named)):
        named = in_turns(world, lambda _: unpacked(named, cache))

    def list_files() -> tuple[Path, Listing]:
        root = existing_folder(named, "data.root")
        return root, list_class_folders(root, config.data)

    return _find(list_files, config.data, ONE, world)


def find_in_label_files(config: Config, world: World, label_kind: str) -> Found:
    data = config.data

    def list_files() -> tuple[Path, Listing]:
        return label_paths(data)[0], list_label_files(data, label_kind)

    return _find(list_files, data, label_kind, world)


def find_unlabelled(config: Config, world: World) -> Found:
    def list_files() -> tuple[Path, Listing]:
        root = existing_folder(str(config.distill.unlabelled), "distill.unlabelled")
        names, warnings = list_images(root)
        refuse_past(len(names), MAX_IMAGES, f"images under {root}")
        if not (present := [name for name in names if os.path.exists(root / name)]):
            raise UserError(" ".join([f"Found no images in {root}.", *warnings]))
        missing, blank = sorted(set(names) - set(present)), np.zeros(len(present), np.int8)
        return root, Listing(
            PackedNames(present), blank, [], blank, missing=missing, warnings=warnings
        )

    return _find(list_files, replace(config.data, more_labels=None), ONE, world)


def _find(
    list_files: Callable[[], tuple[Path, Listing]], data: DataConfig, kind: str, world: World
) -> Found:
    def list_and_stamp() -> tuple[Path, Listing, str]:
        root, found = list_files()
        for path in data.more_label_files:
            found = with_more_labels(root, found, Path(path).expanduser(), data, kind)
        if missing := found.missing:
            problem = f"{len(missing)} file(s) are missing from {root}:{listing(missing)}"
            if not data.skip_unreadable:
                raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
            found.warnings.append(problem)
            found.missing = []
        stamp = hashlib.sha256(bytes(root.resolve()))
        found.sizes = np.zeros(len(found.splits), np.int64)
        for row in range(len(found.splits)):
            stat = os.stat(os.path.join(root, name := found.names[row]))
            # ctime changes even when a copy keeps the old file's size and modification time.
            stamp.update(ascii((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
            found.sizes[row] = stat.st_size
        return root, found, stamp.hexdigest()

    root, found, stamp = world.on_main(list_and_stamp)
    return Found(found, lambda row: read_file(root / found.names[row]), stamp)
