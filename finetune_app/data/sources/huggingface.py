"""A data set on the Hugging Face hub, or a local folder of Parquet or WebDataset shards."""

import json
import re
import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from finetune_app.core.cache import key_of
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, first_line
from finetune_app.core.world import World, in_turns
from finetune_app.data.images.formats import UnavailableImage, UnreadableImage, read_file
from finetune_app.data.labels import table
from finetune_app.data.labels.columns import Roles, read_groups, read_splits, split_in
from finetune_app.data.labels.flags import without_brackets
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.numbers import Numbers
from finetune_app.data.labels.table import Column, Table, TableError, usual
from finetune_app.data.samples import (
    MAX_IMAGES,
    SPLITS,
    TRAIN,
    Coded,
    NumberedNames,
    Source,
    refuse_past,
    split_codes,
)
from finetune_app.data.sources.folders import split_of
from finetune_app.data.sources.walk import stamp_of

# Labels from the typed columns of a Hugging Face data set, with no Python object for a row.


_BETWEEN = "\x1f"
_ROWS_TO_CHOOSE_BY = 1000


def read_arrow(
    parts: Sequence[Any],
    image_column: str,
    config: DataConfig,
    kind: type[Labels],
    is_training: np.ndarray,
) -> tuple[Labels, Coded | None, np.ndarray | None, list[str]]:
    """The labels, the groups, the splits that a column gives the training rows, and notes."""
    tables = [part.data.table.drop_columns(image_column).flatten() for part in parts]
    whole = pa.concat_tables(tables, promote_options="permissive")
    features = parts[0].features.flatten()
    classes = {name: _class_names(features.get(name)) for name in whole.column_names}

    blank = Table([], config)

    def as_text(name: str, rows: Any = whole) -> Column:
        column = Column(name, *_text(rows[name], classes[name], kind), range(len(rows)))
        return column if kind.are_lists else without_brackets(column, blank)

    head = [as_text(name, whole.slice(0, _ROWS_TO_CHOOSE_BY)) for name in classes]
    for column in head:
        if not kind.has_classes:
            column.is_declared = not classes[column.name]
        elif not kind.has_numbers and not usual(list(classes), "label"):
            column.is_declared = bool(classes[column.name])
    # A null is how a data set says "not labelled", and an empty list says "none".
    empty = "unlabelled" if config.empty_labels == "auto" else config.empty_labels
    training, splits = whole.filter(is_training), None
    config = replace(config, file_column=None, empty_labels=empty)
    roles = Roles(Table(head, config))
    in_full = cache(lambda column: as_text(column.name, training))
    for column in map(in_full, roles.split(in_full)):
        # One value divides nothing. It tells which part of a larger set this once was.
        if len(column.cells) > 1 or config.split_column:
            splits = read_splits(column)
    table, groups = roles.labels(kind), None
    for column in (as_text(own.name) for own in roles.group):
        column.refuse("".__eq__, "where a group is expected.")
        read = Coded.of(read_groups(replace(column, codes=np.arange(len(column.cells)))))
        groups = Coded(read.values, read.codes[column.codes])
    names = table.header
    are_floats = all(types.is_floating(whole[name].type) for name in names)
    if kind is Numbers and are_floats and not config.ignore_labels:
        targets = np.stack([whole[name].to_numpy().astype(np.float32) for name in names], 1)
        if not np.isinf(targets).any():  # else the text below names the row
            return kind(names, targets), groups, splits, table.notes
    known = [] if kind.has_numbers else classes[names[0]]
    columns = list(map(as_text, names))
    floats = {cell for c in columns if types.is_floating(whole[c.name].type) for cell in c.cells}
    labels = kind.read(replace(table, columns=columns, known=known, typed_numbers=floats))
    return labels, groups, splits, table.notes + table.warnings


def _class_names(feature: Any) -> list[str]:
    """Those of a `ClassLabel`, or of a list of them."""
    return list(getattr(getattr(feature, "feature", feature), "names", []))


def _text(column: Any, classes: list[str], kind: type[Labels]) -> tuple[list[str], np.ndarray]:
    """The cells as a label file would have them. Those that cannot be text are empty."""
    is_list = hasattr(column.type, "value_field")
    try:
        if types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if is_list:
            column = compute.binary_join(column.cast(pa.list_(pa.string())), _BETWEEN)
        coded = compute.dictionary_encode(column, null_encoding="encode").combine_chunks()
    except pa.ArrowException:
        return [""], np.zeros(len(column), np.int64)

    def name(value: Any) -> str:
        if classes and int(value) >= len(classes):
            raise TableError(f"a label has the number {value}, which names no class.")
        return (classes[int(value)] if int(value) >= 0 else "") if classes else str(value)

    def cell(value: Any) -> str:
        if is_list or (value == "" and kind.are_lists):
            return json.dumps([name(item) for item in value.split(_BETWEEN) if item])
        return name(value)

    cells = ["" if value is None else cell(value) for value in coded.dictionary.to_pylist()]
    return cells, coded.indices.to_numpy().astype(np.int64)


# A data set on the Hugging Face hub, or a local folder of Parquet or WebDataset shards.


_IN_ZIP = re.compile(r"zip://(.+?)::(?:file://)?(.+)", re.S)  # a member, and its archive
_OPEN_ARCHIVES = 128
_LOADERS = ("parquet", "arrow", "webdataset", "imagefolder")  # names that take files in data.args
_BUILDER_OPTIONS = ("name", "data_dir", "data_files", "cache_dir")


class _Images:
    """The image column of each part, which stays on disk. A name ends in the image's own."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns
        self._numbered = NumberedNames({part: len(column) for part, column in columns.items()})
        self._archive, self._lock = lru_cache(_OPEN_ARCHIVES)(ZipFile), threading.Lock()

    def name(self, row: int) -> str:
        path = _member(self._cell(row)["path"])
        own = path.name if path.is_absolute() else path
        return str(PurePosixPath(self._numbered(row), own))

    def load(self, row: int) -> bytes:
        cell = self._cell(row)
        if cell["bytes"] is not None:
            return bytes(cell["bytes"])
        if not cell["path"]:
            raise UnreadableImage("its row holds no image")
        if not (zipped := _IN_ZIP.fullmatch(cell["path"])):
            return read_file(Path(cell["path"]))
        try:
            with self._lock:  # opening an archive reads its whole index, so some stay open
                return self._archive(zipped[2]).read(zipped[1])
        except OSError as error:
            raise UnavailableImage(f"{zipped[2]}: {error.strerror}") from error
        except (BadZipFile, KeyError, RuntimeError, EOFError, zlib.error) as error:
            raise UnreadableImage(f"{zipped[2]}: {first_line(error)}") from error

    def split_folders(self, count: int) -> list[str]:
        """The split that each image's path in an archive names. The library does not look there."""
        if not (count and _IN_ZIP.fullmatch(self._cell(0)["path"] or "")):
            return []
        # The outermost counts, as `train` may also be a class.
        found = [split_in(str(_member(self._cell(row)["path"]))) for row in range(count)]
        return found if TRAIN in found and all(found) else []

    def linked_files(self) -> list[str]:
        """The files and archives of the images that the table holds only a path for."""
        from pyarrow import compute, types

        paths = set()
        for column in self._columns.values():
            if types.is_struct(column.type) and "path" in column.type.names:
                is_linked = compute.struct_field(column, "bytes").is_null()
                linked = compute.struct_field(column, "path").filter(is_linked)
                paths.update(linked.drop_null().to_pylist())
        return sorted({zipped[2] if (zipped := _IN_ZIP.fullmatch(p)) else p for p in paths})

    def sizes(self) -> np.ndarray:
        """From Arrow's offsets alone, so no image is read."""
        from pyarrow import compute, types

        contents = (
            compute.struct_field(chunk, "bytes") if types.is_struct(chunk.type) else chunk
            for column in self._columns.values()
            for chunk in column.chunks
        )
        # Arrow gives no type to a column that is empty throughout, as where all images are paths.
        typed = (c.cast("binary") if types.is_null(c.type) else c for c in contents)
        return np.concatenate([compute.binary_length(c).fill_null(0).to_numpy() for c in typed])

    def _cell(self, row: int) -> dict[str, Any]:
        part, index = self._numbered.place(row)
        cell = self._columns[part][index].as_py()
        return {"bytes": None, "path": None} | (cell if isinstance(cell, dict) else {"bytes": cell})


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    if not data.name:
        raise UserError("Name the data set's hub id, or its folder of shards, with data.name=.")
    if not find_spec("datasets"):
        raise UserError("data=huggingface needs the datasets extra: pip install datasets")
    cache = Path(config.cache.dir).expanduser()
    parts, shards = in_turns(world, lambda _: _open(data, cache, world))
    splits = {name: split for name in parts if (split := split_of(name))}
    splits = splits if len(parts) > 1 else dict.fromkeys(parts, TRAIN)
    if TRAIN not in splits.values():
        raise UserError(f"{data.name} has no train split, only {', '.join(parts)}.")
    lengths = [len(parts[name]) for name in splits]
    refuse_past(sum(lengths), MAX_IMAGES, f"images in {data.name}")
    codes = np.repeat(split_codes(list(splits.values())), lengths)
    is_training = codes == SPLITS.index(TRAIN)
    try:
        image_column = _image_column(parts[next(iter(splits))].features, data)
        used = [parts[name] for name in splits]
        labels, groups, named, notes = read_arrow(used, image_column, data, kind, is_training)
    except TableError as error:
        raise UserError(f"Data set {data.name}: {error}") from None

    images = _Images({name: parts[name].data.column(image_column) for name in splits})
    if len(parts) == 1 and (inner := images.split_folders(*lengths)):
        codes = split_codes(inner)
    elif named is not None:  # as in a label file, it divides the training part
        codes[is_training] = split_codes(list(named))
    unused = ", ".join(name for name in parts if name not in splits)
    # All slices of a split share its files, and differ in the library's fingerprint.
    tables = [(name, parts[name]._fingerprint) for name in splits]
    files = [file["filename"] for name in splits for file in parts[name].cache_files]
    stamp = world.on_main(
        lambda: key_of(tables, image_column, shards, stamp_of(files + images.linked_files()))
    )
    return Source(
        images.name,
        codes,
        labels,
        groups,
        load_row=images.load,
        stamp=stamp,
        sizes=images.sizes(),
        deliberate=frozenset(labels.classes),
        warnings=[f"Left out the split(s) {unused} of {data.name}."] if unused else [],
        notes=notes,
    )


def _open(data: DataConfig, cache: Path, world: World) -> tuple[dict[str, Any], str]:
    """The parts, and a stamp of any local shards. The library copies those into Arrow files."""
    import datasets

    if not world.is_main:
        datasets.disable_progress_bars()
    folder = Path(str(data.name)).expanduser()
    name = str(folder.absolute() if folder.is_dir() else data.name)
    try:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            shards = ""
            opened = datasets.load_from_disk(name, keep_in_memory=False)
        elif folder.is_dir() or name in _LOADERS:
            options = {"cache_dir": str(cache / "huggingface")} | data.args
            shards = _stamp_of_shards(name, options)
            # The library goes by mtime alone, and would keep its copy of a shard that was replaced.
            opened = _load(name, options | {"cache_dir": f"{options['cache_dir']}/{shards[:32]}"})
        else:
            shards = ""
            opened = _load(name, data.args)
    except Exception as error:  # the library passes on whatever its readers raise
        raise UserError(
            f"Cannot load the data set {data.name}: {first_line(error.__cause__ or error)}\n"
            "data.name is a hub id or a folder of shards. Check it, the network and data.args."
        ) from error
    parts = dict(opened) if isinstance(opened, dict) else {TRAIN: opened}
    if not all(isinstance(part, datasets.Dataset) for part in parts.values()):
        raise UserError("data.args.streaming cannot be used: each step reads rows from anywhere.")
    return parts, shards


def _stamp_of_shards(name: str, options: dict[str, Any]) -> str:
    import datasets

    choice = {key: options[key] for key in _BUILDER_OPTIONS if key in options}
    by_split = datasets.load_dataset_builder(name, **choice).config.data_files or {}
    return stamp_of(path for paths in by_split.values() for path in paths)


def _load(name: str, options: dict[str, Any]) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, **options)
    except datasets.exceptions.DatasetGenerationError as error:
        # datasets 5 labels the images in an archive by the folder that the archive lies in.
        if "Invalid string class label" not in str(error.__cause__) or "split" in options:
            raise
    parts = datasets.load_dataset(name, **options | {"drop_labels": True})
    for split, part in parts.items():
        paths = (_member(cell["path"]) for cell in part.data.column("image").to_pylist())
        parts[split] = part.add_column("label", [path.parent.name for path in paths])
    return parts


def _member(path: str | None) -> PurePosixPath:
    """The path within its archive, if it lies in one."""
    return PurePosixPath(zipped[1] if (zipped := _IN_ZIP.fullmatch(path or "")) else path or "")


def _image_column(features: Any, data: DataConfig) -> str:
    import datasets

    def holds_images(feature: Any) -> bool:
        is_binary = "binary" in str(getattr(feature, "dtype", ""))
        is_file = isinstance(feature, dict) and "bytes" in feature
        return isinstance(feature, datasets.Image) or is_binary or is_file

    names = [name for name, feature in features.items() if holds_images(feature)]
    if data.file_column:
        found = table.named(names, data.file_column)
    else:
        found = table.usual(names, "file") or list(range(len(names)))
    if len(found) != 1:
        raise TableError(
            f"of the columns {', '.join(features)}, {' and '.join(names) or 'none'} could hold the "
            "images. Name one that does with data.file_column."
        )
    name: str = names[found[0]]
    return name
