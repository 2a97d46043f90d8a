"""Image files, labelled by their folders or by label files."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.config import Config, DataConfig
from finetune_app.data.classes import for_scoring
from finetune_app.data.conventions import Conventions
from finetune_app.data.folder import list_class_folders, list_images
from finetune_app.data.label_file import list_label_files
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.more_labels import with_more_labels
from finetune_app.data.samples import MAX_IMAGES, Source, refuse_past
from finetune_app.data.sources.archive import is_archive, unpacked
from finetune_app.data.sources.turns import in_turns
from finetune_app.data.walk import existing_folder, file_state
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.world import World


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    root, cache = (Path(str(path)).expanduser() for path in (data.root, config.cache.dir))
    if not data.labels and world.on_main(lambda: is_archive(root)):
        data = replace(data, root=str(in_turns(world, lambda _: unpacked(root, cache))))

    def list_all() -> Source:
        source = _list_files(data, kind)
        for path in data.more_label_files:
            source = with_more_labels(source, Path(path).expanduser(), data)
        return _stamped(source, data)

    return world.on_main(list_all)


def list_labelled(
    config: DataConfig,
    kind: type[Labels],
    classes: Sequence[str],
    conventions: Conventions | None = None,
) -> Source:
    """Images to score a model with these classes on."""
    if not config.labels and kind is not OneClass:
        raise UserError("Class folders give one class an image. This model needs a label file.")
    return for_scoring(_list_files(config, kind, classes, conventions), config, classes)


def find_unlabelled(config: Config, world: World) -> Source:
    def list_all() -> Source:
        root = existing_folder(str(config.distill.unlabelled), "distill.unlabelled")
        source = list_images(root)
        refuse_past(len(source), MAX_IMAGES, f"images under {root}")
        present = np.array([os.path.exists(source.path(i)) for i in range(len(source))], bool)
        if not present.any():
            raise UserError(" ".join([f"Found no images in {root}.", *source.warnings]))
        source.missing.extend(map(source.name, np.flatnonzero(~present).tolist()))
        return _stamped(source.take(present), config.data)

    return world.on_main(list_all)


def _list_files(
    config: DataConfig,
    kind: type[Labels],
    known: Sequence[str] = (),
    conventions: Conventions | None = None,
) -> Source:
    if config.labels:
        return list_label_files(config, kind, known, conventions)
    return list_class_folders(existing_folder(str(config.root), "data.root"), config)


def _stamped(source: Source, config: DataConfig) -> Source:
    if missing := source.missing:
        problem = f"{len(missing)} file(s) are missing from {source.root}:{listing(missing)}"
        if not config.skip_unreadable:
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        source.warnings.append(problem)
    stamp, sizes = hashlib.sha256(bytes(source.root.resolve())), np.zeros(len(source), np.int64)
    for index in range(len(source)):
        state = file_state(os.path.join(source.root, name := source.name(index)))
        stamp.update(ascii((name, state)).encode())
        sizes[index] = state[0]
    return replace(source, stamp=stamp.hexdigest(), sizes=sizes, missing=[])
