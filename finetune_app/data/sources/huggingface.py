"""A data set on the Hugging Face hub, or a local folder of Parquet or WebDataset shards.

The images stay on disk. The labels are read from Arrow's columns with no Python object for a row,
and then follow the same rules as those of a label file.
"""

import json
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from finetune_app.core.cache import key_of
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, first_line
from finetune_app.core.world import World, main_rank_first
from finetune_app.data.images.formats import (
    ZIP_ERRORS,
    UnavailableImage,
    UnreadableImage,
    read_file,
)
from finetune_app.data.labels.columns import Roles, read_groups, read_splits, split_in
from finetune_app.data.labels.flags import without_brackets
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.outputs import Numbers
from finetune_app.data.labels.table import Column, Table, TableError, named, usual
from finetune_app.data.samples import (
    MAX_IMAGES,
    SPLITS,
    TRAIN,
    Coded,
    NumberedNames,
    Source,
    check_limit,
    split_codes,
)
from finetune_app.data.sources.folders import split_of
from finetune_app.data.sources.walk import stamp_of

if TYPE_CHECKING:
    import pandas as pd

# The values of `data.name` that take their files in `data.args`.
_FILE_LOADERS = ("parquet", "arrow", "webdataset", "imagefolder")
# The keys of `data.args` that decide which files are read.
_BUILDER_OPTIONS = ("name", "data_dir", "data_files", "cache_dir")
_ZIP_URL = re.compile(r"zip://(?P<member>.+?)::(?:file://)?(?P<archive>.+)", re.S)
# Opening an archive reads its whole index, so this many stay open.
_MAX_OPEN_ARCHIVES = 128
# The columns' roles are told from this many rows.
_PREVIEW_ROWS = 1000
# Arrow finds the distinct values of text but not of lists, so a list is joined by this first.
_LIST_SEPARATOR = "\x1f"


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    if not data.name:
        raise UserError("Name the data set's hub id, or its folder of shards, with data.name=.")
    if not find_spec("datasets"):
        raise UserError("data=huggingface needs the datasets extra: pip install datasets")
    cache_folder = Path(config.cache.dir).expanduser()
    all_parts, shards_stamp = main_rank_first(world, lambda _: _open(data, cache_folder, world))

    splits = _splits_of_parts(list(all_parts), data)
    parts = {name: all_parts[name] for name in splits}
    lengths = [len(part) for part in parts.values()]
    check_limit(sum(lengths), MAX_IMAGES, f"images in {data.name}")
    codes = np.repeat(split_codes(list(splits.values())), lengths)
    is_training = codes == SPLITS.index(TRAIN)
    try:
        image_column = _image_column(next(iter(parts.values())).features, data)
        columns = _LabelColumns(list(parts.values()), image_column, data, kind)
        column_splits = columns.splits(is_training)
        labels, notes = columns.labels()
        groups = columns.groups()
    except TableError as error:
        raise UserError(f"Data set {data.name}: {error}") from None

    images = _Images({name: part.data.column(image_column) for name, part in parts.items()})
    archive_splits = images.splits_in_archive() if len(all_parts) == 1 else []
    if archive_splits:
        codes = split_codes(archive_splits)
    elif column_splits is not None:  # as in a label file, it divides the training part
        codes[is_training] = split_codes(list(column_splits))

    def stamp() -> str:
        # All slices of a split share its files, and differ in the library's fingerprint.
        fingerprints = [(name, part._fingerprint) for name, part in parts.items()]
        files = [file["filename"] for part in parts.values() for file in part.cache_files]
        files += images.linked_files()
        return key_of(fingerprints, image_column, shards_stamp, stamp_of(files))

    unused = ", ".join(name for name in all_parts if name not in parts)
    return Source(
        name_row=images.name,
        splits=codes,
        labels=labels,
        groups=groups,
        load_row=images.load,
        stamp=world.on_main(stamp),
        sizes=images.sizes(),
        deliberate=frozenset(labels.classes),
        warnings=[f"Left out these splits of {data.name}: {unused}."] if unused else [],
        notes=notes,
    )


def as_frame(dataset: Any) -> "pd.DataFrame":
    """A data set that the caller has loaded, with its images still encoded and its classes named.

    Each part of a `DatasetDict` keeps its split, in a column.
    """
    import datasets
    import pandas as pd

    if isinstance(dataset, datasets.DatasetDict):
        parts = []
        for name in dataset:
            split = split_of(name)
            if not split:
                raise UserError(f"The part '{name}' is no split. Drop it, or pass one part.")
            part = as_frame(dataset[name])
            divides_itself = split == TRAIN and "split" in part.columns
            parts.append(part if divides_itself else part.assign(split=split))
        return pd.concat(parts, ignore_index=True)
    if not isinstance(dataset, datasets.Dataset):
        raise UserError("A streamed data set may never end. Load it without streaming=True.")

    table = dataset.with_format("arrow")[:]  # as selected and shuffled, without any transform
    frame = table.to_pandas()
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            images = _Images({TRAIN: table[name]})
            frame[name] = [images.path_or_content(row) for row in range(len(table))]
        elif classes := _class_names(feature):
            cells, codes = _distinct_cells(table[name], classes, labels_are_lists=False)
            frame[name] = np.array(cells, object)[codes]
    return frame


def _open(data: DataConfig, cache_folder: Path, world: World) -> tuple[dict[str, Any], str]:
    """The parts, and a stamp of any local shards. The library copies those into Arrow files."""
    import datasets

    if not world.is_main:
        datasets.disable_progress_bars()
    folder = Path(str(data.name)).expanduser()
    name = str(folder.absolute() if folder.is_dir() else data.name)
    shards_stamp = ""
    try:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        elif folder.is_dir() or name in _FILE_LOADERS:
            options = {"cache_dir": str(cache_folder / "huggingface")} | data.args
            shards_stamp = _stamp_of_shards(name, options)
            # The library goes by mtime alone, and would keep its copy of a shard that was replaced.
            options["cache_dir"] = f"{options['cache_dir']}/{shards_stamp[:32]}"
            loaded = _load(name, options)
        else:
            loaded = _load(name, data.args)
    except Exception as error:  # the library passes on whatever its readers raise
        raise UserError(
            f"Cannot load the data set {data.name}: {first_line(error.__cause__ or error)}\n"
            "data.name is a hub id or a folder of shards. Check it, the network and data.args."
        ) from error
    parts = dict(loaded) if isinstance(loaded, dict) else {TRAIN: loaded}
    if not all(isinstance(part, datasets.Dataset) for part in parts.values()):
        raise UserError("data.args.streaming cannot be used: each step reads rows from anywhere.")
    return parts, shards_stamp


def _stamp_of_shards(name: str, options: dict[str, Any]) -> str:
    import datasets

    builder_options = {key: options[key] for key in _BUILDER_OPTIONS if key in options}
    files_by_split = datasets.load_dataset_builder(name, **builder_options).config.data_files or {}
    return stamp_of(path for paths in files_by_split.values() for path in paths)


def _load(name: str, options: dict[str, Any]) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, **options)
    except datasets.exceptions.DatasetGenerationError as error:
        if "Invalid string class label" not in str(error.__cause__) or "split" in options:
            raise
    # datasets 5 labels the images in an archive by the folder that the archive lies in, and fails.
    parts = datasets.load_dataset(name, **(options | {"drop_labels": True}))
    for split, part in parts.items():
        cells = part.data.column("image").to_pylist()
        labels = [_inner_path(cell["path"]).parent.name for cell in cells]
        parts[split] = part.add_column("label", labels)
    return parts


def _splits_of_parts(names: list[str], data: DataConfig) -> dict[str, str]:
    """The parts to use, each with its split. A single part is for training, whatever its name."""
    if len(names) == 1:
        return {names[0]: TRAIN}
    splits = {}
    for name in names:
        if split := split_of(name):
            splits[name] = split
    if TRAIN not in splits.values():
        raise UserError(f"{data.name} has no train split, only {', '.join(names)}.")
    return splits


def _image_column(features: Any, data: DataConfig) -> str:
    import datasets

    def holds_images(feature: Any) -> bool:
        is_binary = "binary" in str(getattr(feature, "dtype", ""))
        is_file = isinstance(feature, dict) and "bytes" in feature
        return isinstance(feature, datasets.Image) or is_binary or is_file

    names: list[str] = [name for name, feature in features.items() if holds_images(feature)]
    if data.file_column:
        matches = named(names, data.file_column)
    else:
        matches = usual(names, "file") or list(range(len(names)))
    if len(matches) != 1:
        raise TableError(
            f"of the columns {', '.join(features)}, {' and '.join(names) or 'none'} could hold the "
            "images. Name one that does with data.file_column."
        )
    return names[matches[0]]


class _Images:
    """The image column of each part. A cell holds an image's bytes, its path, or both."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns
        self._numbered = NumberedNames({part: len(column) for part, column in columns.items()})
        self._open_archive = lru_cache(_MAX_OPEN_ARCHIVES)(ZipFile)
        self._archive_lock = threading.Lock()

    def name(self, row: int) -> str:
        """The part and the row in it, and then the image's own name: `train/7/cat.jpg`."""
        path = _inner_path(self._cell(row)["path"])
        return str(PurePosixPath(self._numbered(row), path.name if path.is_absolute() else path))

    def load(self, row: int) -> bytes:
        cell = self._cell(row)
        if cell["bytes"] is not None:
            return bytes(cell["bytes"])
        if not cell["path"]:
            raise UnreadableImage("its row holds no image")
        url = _ZIP_URL.fullmatch(cell["path"])
        if not url:
            return read_file(Path(cell["path"]))
        try:
            with self._archive_lock:
                return self._open_archive(url["archive"]).read(url["member"])
        except OSError as error:
            raise UnavailableImage(f"{url['archive']}: {error.strerror}") from error
        except (KeyError, *ZIP_ERRORS) as error:
            raise UnreadableImage(f"{url['archive']}: {first_line(error)}") from error

    def path_or_content(self, row: int) -> str | bytes | None:
        cell = self._cell(row)
        if cell["bytes"] is None and not _ZIP_URL.fullmatch(cell["path"] or ""):
            return cell["path"] and os.path.abspath(cell["path"])
        return self.load(row)

    def splits_in_archive(self) -> list[str]:
        """The split that each image's path in an archive names. The library does not look there."""
        count = sum(len(column) for column in self._columns.values())
        if not count or not _ZIP_URL.fullmatch(self._cell(0)["path"] or ""):
            return []
        # The outermost folder counts, as `train` may also be a class.
        splits = [split_in(str(_inner_path(self._cell(row)["path"]))) for row in range(count)]
        return splits if TRAIN in splits and all(splits) else []

    def linked_files(self) -> list[str]:
        """The files and archives of the images that the table holds only a path for."""
        files = set()
        for column in self._columns.values():
            if not (types.is_struct(column.type) and "path" in column.type.names):
                continue
            is_linked = compute.struct_field(column, "bytes").is_null()
            paths = compute.struct_field(column, "path").filter(is_linked).drop_null()
            for path in paths.to_pylist():
                url = _ZIP_URL.fullmatch(path)
                files.add(url["archive"] if url else path)
        return sorted(files)

    def sizes(self) -> np.ndarray:
        """From Arrow's offsets alone, so no image is read."""
        sizes = []
        for column in self._columns.values():
            for chunk in column.chunks:
                contents = chunk
                if types.is_struct(chunk.type):
                    contents = compute.struct_field(chunk, "bytes")
                # Arrow gives no type to a column that is empty throughout, as where all are paths.
                if types.is_null(contents.type):
                    contents = contents.cast("binary")
                sizes.append(compute.binary_length(contents).fill_null(0).to_numpy())
        return np.concatenate(sizes)

    def _cell(self, row: int) -> dict[str, Any]:
        part, index = self._numbered.locate(row)
        cell = self._columns[part][index].as_py()
        if isinstance(cell, dict):
            return {"bytes": cell.get("bytes"), "path": cell.get("path")}
        return {"bytes": cell, "path": None}


def _inner_path(path: str | None) -> PurePosixPath:
    """The path within its archive, if it lies in one."""
    url = _ZIP_URL.fullmatch(path or "")
    if url:
        return PurePosixPath(url["member"])
    return PurePosixPath(path or "")


class _LabelColumns:
    """All columns but the images. Each gets one role, so read the splits before the labels."""

    def __init__(
        self, parts: Sequence[Any], image_column: str, config: DataConfig, kind: type[Labels]
    ) -> None:
        tables = [part.data.table.drop_columns(image_column).flatten() for part in parts]
        self._arrow = pa.concat_tables(tables, promote_options="permissive")
        self._config = config
        self._kind = kind
        names = self._arrow.column_names
        features = parts[0].features.flatten()
        self._class_names = {name: _class_names(features.get(name)) for name in names}

        first_rows = self._arrow.slice(0, _PREVIEW_ROWS)
        preview = [self._as_text(first_rows, name) for name in names]
        # A `ClassLabel` is no measurement, and holds the classes unless a name says otherwise.
        for column in preview:
            is_class_label = bool(self._class_names[column.name])
            if not kind.has_classes:
                column.is_declared = not is_class_label
            elif not kind.has_numbers and not usual(names, "label"):
                column.is_declared = is_class_label
        # A null is how a data set says "not labelled", and an empty list says "none".
        empty_labels = "unlabelled" if config.empty_labels == "auto" else config.empty_labels
        table_config = replace(config, file_column=None, empty_labels=empty_labels)
        self._roles = Roles(Table(preview, table_config))

    def splits(self, is_training: np.ndarray) -> np.ndarray | None:
        """The splits that a column gives the training rows, if one does."""
        training = self._arrow.filter(is_training)

        @cache
        def in_full(column: Column) -> Column:
            return self._as_text(training, column.name)

        for preview in self._roles.split(in_full):
            column = in_full(preview)
            # One value divides nothing. It tells which part of a larger set this once was.
            if len(column.cells) > 1 or self._config.split_column:
                return read_splits(column)
        return None

    def labels(self) -> tuple[Labels, list[str]]:
        """The labels, and notes for the user."""
        kind = self._kind
        table = self._roles.labels(kind)
        names = table.header
        float_names = [name for name in names if types.is_floating(self._arrow[name].type)]
        if kind is Numbers and float_names == names and not self._config.ignore_labels:
            values = [self._arrow[name].to_numpy().astype(np.float32) for name in names]
            targets = np.stack(values, axis=1)
            if not np.isinf(targets).any():  # else reading them as text names the row
                return kind(names, targets), table.notes

        columns = [self._as_text(self._arrow, name) for name in names]
        float_cells: set[str] = set()
        for column in columns:
            if column.name in float_names:
                float_cells.update(column.cells)
        classes = [] if kind.has_numbers else self._class_names[names[0]]
        labels = kind.read(
            replace(table, columns=columns, known=classes, typed_numbers=float_cells)
        )
        return labels, table.notes + table.warnings

    def groups(self) -> Coded | None:
        if not self._roles.group:
            return None
        column = self._as_text(self._arrow, self._roles.group[0].name)
        column.refuse_empty()
        distinct_cells = replace(column, codes=np.arange(len(column.cells)))
        groups = Coded.of(read_groups(distinct_cells))
        return Coded(groups.values, groups.codes[column.codes])

    def _as_text(self, rows: Any, name: str) -> Column:
        """A column of these rows, as a label file would have it."""
        cells, codes = _distinct_cells(rows[name], self._class_names[name], self._kind.are_lists)
        column = Column(name, cells, codes, range(len(rows)))
        if self._kind.are_lists:
            return column
        return without_brackets(column, Table([], self._config))


def _class_names(feature: Any) -> list[str]:
    """Those of a `ClassLabel`, or of a list of them."""
    item = getattr(feature, "feature", feature)
    return list(getattr(item, "names", []))


def _distinct_cells(
    column: Any, classes: list[str], labels_are_lists: bool
) -> tuple[list[str], np.ndarray]:
    """The distinct values as text, and each row's index in those. What cannot be text is empty."""
    is_list = hasattr(column.type, "value_field")
    try:
        if types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if is_list:
            column = compute.binary_join(column.cast(pa.list_(pa.string())), _LIST_SEPARATOR)
        encoded = compute.dictionary_encode(column, null_encoding="encode").combine_chunks()
    except pa.ArrowException:
        return [""], np.zeros(len(column), np.int64)

    cells = []
    for value in encoded.dictionary.to_pylist():
        if value is None:
            cells.append("")
        elif is_list or (value == "" and labels_are_lists):
            items = [_label_text(item, classes) for item in value.split(_LIST_SEPARATOR) if item]
            cells.append(json.dumps(items))
        else:
            cells.append(_label_text(value, classes))
    return cells, encoded.indices.to_numpy().astype(np.int64)


def _label_text(value: Any, classes: list[str]) -> str:
    """A `ClassLabel` holds the number of a class, or -1 for none."""
    if not classes:
        return str(value)
    number = int(value)
    if number >= len(classes):
        raise TableError(f"a label has the number {value}, which names no class.")
    return classes[number] if number >= 0 else ""
