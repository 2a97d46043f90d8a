"""Labels that stand in the images' own paths: in their file names, or as their folders."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

# A word and a number, as in cat.12.jpg or british_shorthair_7.png.
NUMBERED_NAME = r"^(\D+?)[ ._-]+\d+\.\w+$"
# What cameras and scripts call their files, and nobody calls a class.
_NO_CLASS = re.compile(
    r"_?(im[ag]*e?|ds[cf]+n?|pxl|mvimg|pano|vid|photo|pic(ture)?|frame|scan|screenshot|file|tile"
    r"|sample|train|test|val|cam(era)?\W?\w?|id)s?",
    re.I,
)


def label_in_name(path: str, pattern: str) -> str:
    """What the pattern's first group finds in the file's name. Empty if it does not fit."""
    match = re.search(pattern, posixpath.basename(path))
    return (match[1] or "") if match else ""


def classes_in_names(paths: Sequence[str]) -> list[str]:
    """The words before the numbers, if all files are named so and those could be classes."""
    counts = Counter(label_in_name(path, NUMBERED_NAME) for path in paths)
    repeat = bool(counts) and min(counts.values()) > 1
    if "" in counts or len(counts) < 2 or not repeat or any(map(_NO_CLASS.fullmatch, counts)):
        return []
    return sorted(counts)
