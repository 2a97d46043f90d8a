"""The `data` and `augment` keys."""

import re
from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

from finetune_app.core.config.fields import (
    NOT_NEGATIVE,
    POSITIVE,
    Limit,
    auto_or,
    between,
    is_number,
    one_of,
    section,
    setting,
)
from finetune_app.core.errors import UserError


def _numbers(value: Any, *lengths: int) -> bool:
    return isinstance(value, list | tuple) and len(value) in lengths and all(map(is_number, value))


def _all(holds: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(holds, value))


def _is_range(value: Any) -> bool:
    return _numbers(value, 2) and value[0] < value[1]


def _is_side(value: Any) -> bool:
    return isinstance(value, int) and 8 <= value <= 8192


_IMAGE_SIZE = Limit(
    lambda value: all(map(_is_side, value)) if _numbers(value, 2) else _is_side(value),
    "from 8 to 8192, or [height,width] in that range",
)
_VALUE_RANGE = Limit(
    lambda value: value in ("auto", "depth", "full") or _is_range(value) or _all(_is_range, value),
    "[black,white] with black below white, a list of those, or one of auto, depth, full",
)
_MEAN = Limit(partial(_all, between(0, 1).holds), "a list of numbers from 0 to 1")
_STD = Limit(partial(_all, between(1e-9, 1).holds), "a list of numbers above 0, up to 1")
_COLUMN_KINDS = Limit(
    lambda kinds: all(k in ("class", "number") or isinstance(k, list) for k in kinds.values()),
    "class, number or a list of grades for each column",
)
_BANDS = Limit(partial(_all, POSITIVE.holds), "a list of band numbers, counted from 1")


DEFAULT_BATCH_SIZE = 32


@section
class DataConfig:
    """Where the images and their labels are, and how they are read."""

    # Set by the `data` group.
    source: str = "digits"
    # The folder of images, or a zip of class folders. Default for a label file: its own folder.
    root: str | None = None
    # Under data=huggingface, a hub id or a folder of shards. Under data=torchvision, the class.
    name: str | None = None
    # Arguments for that library's loader, as in +data.args.split=train.
    args: dict[str, Any] = field(default_factory=dict)
    # The label file.
    labels: str | None = None
    # A label file for the validation split, where it has its own.
    validation_labels: str | None = None
    # A label file for the test split, where it has its own.
    test_labels: str | None = None
    # Label files to train on as well, such as those of `suggest`: a path or a list of paths.
    more_labels: Any = None
    # Label files whose labels replace those that their images have, as suspects.html saves them.
    corrections: Any = None
    # The column that names the images. Default: the one that fits the files on disk.
    file_column: str | None = None
    # The column of labels, or a list of columns. Default: found by its name or its cells.
    label_column: Any = None
    # A regular expression on each file's name, whose first group is the label, as in `^(cat|dog)`.
    label_pattern: str | None = None
    # Under multi_output, what a column holds: class, number, or its grades in order. Default: text
    # is a class, a few whole numbers are grades, and other numbers are a measurement.
    column_kinds: dict[str, Any] = setting({}, _COLUMN_KINDS)
    # The column that says train, val or test. Also none, or folders for the split folder in each
    # image's path. Default: found.
    split_column: str | None = None
    # A column such as the patient, whose images must stay on one side of the split.
    group_column: str | None = None
    # The same as a regular expression on the path, whose brackets mark the group.
    group_pattern: str | None = None
    # Also keep images that look alike on one side, such as several shots of one object.
    group_look_alikes: bool = True
    # Whether the label file may have a header row.
    header: bool = True
    # The label file's encoding, unless it has a byte order mark: any Python codec.
    encoding: str = "utf-8"
    # What sets the labels in a cell apart, or none. Default: found from the cells.
    label_separator: str | None = None
    # Whether an empty row or flag says no under multi_label, or is not labelled yet.
    empty_labels: str = setting("auto", one_of("auto", "none", "unlabelled"))
    # The decimal mark of measurements.
    decimal: str = setting("auto", one_of("auto", "point", "comma"))
    # Take labels as class names even where they look like lists or measurements.
    plain_labels: bool = False
    # Labels that differ only in letter case are refused, kept apart or merged.
    label_case: str = setting("check", one_of("check", "keep", "merge"))
    # Labels to do without, such as `[Not sure,Skip]`.
    ignore_labels: list[str] = field(default_factory=list)
    # Globs for files and folders to leave out, at any depth, such as `[*.png,Examples]`.
    exclude: list[str] = field(default_factory=list)
    # The side of the model's input, or [height, width]. Default: the weights' own.
    image_size: Any = setting(None, _IMAGE_SIZE)
    # How an image gets that shape. auto shows all of it.
    fit: str = setting("auto", one_of("auto", "crop", "squash", "pad"))
    # The bands or pages of a TIFF to use, counted from 1. Default: all.
    bands: list[int] | None = setting(None, _BANDS)
    # The values that are black and white in images of over 8 bits, or a pair for each band. depth
    # goes by what a file states, and full by all 16 bits. auto measures the training images.
    value_range: Any = setting("auto", _VALUE_RANGE)
    # For normalisation. Default: that of the pretrained weights.
    mean: list[float] | None = setting(None, _MEAN)
    # For normalisation. Default: that of the pretrained weights.
    std: list[float] | None = setting(None, _STD)
    # Images in a step, over all ranks and accumulation steps. Default: 32, or fewer for a patch
    # head on large images and for a short thaw.
    batch_size: int | None = setting(None, POSITIVE)
    # The share of each class that is held out, where the data has no validation split.
    validation_fraction: float = setting(0.2, between(0.001, 0.9))
    # Cross-validate on this many folds of the training and validation images, then learn from all.
    folds: int | None = setting(None, between(2, 100))
    # Use only this share of the training and validation images. Default: all, or as many as a
    # search finds time for.
    fraction: float | None = setting(None, between(0.00001, 1))
    # Decode and check all images before the first step, or each when it is met. auto is lazy
    # from 100,000 images on.
    decode: str = setting("auto", one_of("auto", "first", "lazy"))
    # Train without the images that cannot be read, in place of stopping.
    skip_unreadable: bool = False
    # Decoding threads for each rank. Default: the cores, shared out.
    workers: int | None = setting(None, NOT_NEGATIVE)

    def __post_init__(self) -> None:
        # These fields take several types, so nothing has converted their values.
        names, size = self.label_column, self.image_size
        if names is not None:
            names = list(map(str, names)) if isinstance(names, list) else str(names)
        size = int(size) if isinstance(size, str) and size.isdecimal() else size
        given = self.column_kinds.items()
        kinds = {str(name): list(map(str, k)) if isinstance(k, list) else k for name, k in given}
        vars(self).update(label_column=names, image_size=size, column_kinds=kinds)

    @property
    def label_columns(self) -> list[str]:
        names = self.label_column or []
        return [names] if isinstance(names, str) else names

    @property
    def more_label_files(self) -> list[str]:
        return _as_paths(self.more_labels)

    @property
    def correction_files(self) -> list[str]:
        return _as_paths(self.corrections)

    def check(self) -> None:
        if self.group_column and self.group_pattern:
            raise UserError("Set data.group_column or data.group_pattern, not both.")
        _compiled("data.group_pattern", self.group_pattern or "")
        if self.label_pattern and not _compiled("data.label_pattern", self.label_pattern).groups:
            raise UserError("data.label_pattern needs brackets around the label, as in ^(cat|dog)")


@section
class AugmentConfig:
    """The random changes to a training image. `auto` is what leaves the task's labels true."""

    # The least share of the image that a random crop keeps. auto is 0.6, and no crop for
    # regression or a patch head.
    min_area: Any = setting("auto", auto_or(between(0.01, 1)))
    # That crop's largest change of aspect ratio. auto is 1.33 where there is a crop.
    max_aspect: Any = setting("auto", auto_or(between(1, 4)))
    # Flip half of the images left to right. auto is off for regression.
    flip: Any = setting("auto", auto_or(Limit(lambda v: isinstance(v, bool), "true or false")))
    # The largest rotation, in degrees.
    rotate: float = setting(0.0, between(0, 180))
    # The largest change of brightness and contrast. auto is 0.2, and none for regression or bands.
    jitter: Any = setting("auto", auto_or(between(0, 1)))
    # trivial is TrivialAugment, and rand is RandAugment. auto is trivial from the ninth epoch on
    # where the model's recipe has it, and none for regression, bands, a patch head or a student.
    policy: str = setting("auto", one_of("auto", "none", "trivial", "rand"))
    # The _target_ and arguments of a callable from a uint8 image (C, H, W) to one of that shape.
    transform: dict[str, Any] = field(default_factory=dict)
    # Cycle through this many fixed views in phases without a cache too.
    views: int | None = setting(None, POSITIVE)

    def check(self) -> None:
        if self.transform and not isinstance(self.transform.get("_target_"), str):
            raise UserError("Name the transform's class with +augment.transform._target_=.")


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"{key} is not a regular expression: {error}.") from None


def _as_paths(value: Any) -> list[str]:
    paths = value or []
    return list(map(str, paths if isinstance(paths, list) else [paths]))
