"""Find the images that the cells of a label file mean."""

import os
import posixpath
import re
from collections.abc import Callable, Container
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from finetune_app.data.formats import EXTENSIONS, HEIC_EXTENSIONS
from finetune_app.data.layout import split_of
from finetune_app.data.masks import find_masks
from finetune_app.data.text import visible
from finetune_app.data.walk import Walker

EXTENSION = rf"\.(?:{'|'.join(sorted(e[1:] for e in EXTENSIONS | HEIC_EXTENSIONS))})"
_IMAGE_NAME = re.compile(rf"[^,;\t]+{EXTENSION}", re.I)
_ENDING = re.compile(rf"{EXTENSION}$", re.I)

_Parts = tuple[str, ...]
_Spelling = Callable[[str], _Parts]


def is_image_name(cell: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(cell))


def split_in(path: str) -> str:
    """The split that one of its folders stands for, if any does."""
    return next(filter(None, map(split_of, path.split("/")[:-1])), "")


class Locator:
    """A cell fits an image if, in some spelling, the one is the end of the other."""

    def __init__(self, root: Path, walker: Walker, lists_all: bool = True) -> None:
        """Without `lists_all`, the root is walked only for a cell that is no file's path."""
        self._root, self._walker, self._lists_all = root, walker, lists_all
        self._indexes: dict[tuple[_Spelling, bool, int], dict[_Parts, list[str]]] = {}

    @cached_property
    def _images(self) -> dict[str, None]:
        """In order. Walked at the first use, so that a fault in the table shows at once."""
        names = list(self._walker.names(self._root))
        return dict.fromkeys(name for name in names if name not in self._walker.broken_links)

    @cached_property
    def masks(self) -> set[str]:
        return find_masks(self._root, list(self._images))[0]

    def unlisted(self, listed: Container[str]) -> list[str]:
        """None where all rows gave absolute paths: the root may then be any folder, and huge."""
        return [image for image in vars(self).get("_images", ()) if image not in listed]

    def exactly(self, cell: str, folder: str = "") -> list[str]:
        """The paths from the root that the cell could mean. `folder` is tried first."""
        path = _path(cell)
        for candidate in (posixpath.join(folder, path), path):
            if self._lists_all and not os.path.isabs(candidate) and candidate in self._images:
                return [candidate]
        if os.path.isfile(whole := os.path.join(self._root.absolute(), path)):
            base = self._root.absolute()
            if not Path(whole).is_relative_to(base):  # `..` leaves a linked root through its target
                base = self._root.resolve()
            return [Path(os.path.relpath(whole, base)).as_posix()]
        return self._fitting(path, _parts) or self._fitting(path, _unpadded)

    def loosely(self, cell: str) -> list[str]:
        """After a tool changed extensions or folders, or put a prefix before the names.

        Only for a column of which no cell fits exactly: one odd row rather means a lost file.
        """
        path = _ENDING.sub("", _path(cell))
        found = self._fitting(path, _parts) or self._fitting(path, _words)
        # train/1.jpg is never test/1.jpg.
        return [image for image in found if len({"", split_in(path), split_in(image)}) < 3]

    def excludes(self, cell: str) -> bool:
        """Whether `data.exclude` takes a row's image, which the row may name by an id alone."""
        globs = self._walker.excluded
        is_lost = bool(globs.patterns) and cell not in self._images
        return globs.fit(_path(cell)) or (is_lost and any(map(globs.fit, self._all.exactly(cell))))

    @cached_property
    def _all(self) -> "Locator":
        return Locator(self._root, Walker())

    def _fitting(self, path: str, spelling: _Spelling) -> list[str]:
        parts, has_extension = spelling(path), bool(_ENDING.search(path))
        whole = self._index(spelling, has_extension, 0)
        found = whole.get(parts) or self._index(spelling, has_extension, len(parts)).get(parts)
        endings = (whole.get(parts[start:]) for start in range(1, len(parts)))
        return (found or next(filter(None, endings), [])) if parts else []

    def _index(self, spelling: _Spelling, extension: bool, length: int) -> dict[_Parts, list[str]]:
        """The images by their last `length` parts, or with 0 by all."""
        if not (index := self._indexes.setdefault((spelling, extension, length), {})):
            for image in self._images:
                parts = spelling(image if extension else _ENDING.sub("", image))
                index.setdefault(parts[-length:], []).append(image)
        return index


def _path(cell: str) -> str:
    """Label Studio names a file by an address, such as /data/local-files/?d=photos/a%20b.jpg."""
    is_address = "://" in cell or "/?d=" in cell or cell.startswith("/data/upload/")
    return (unquote(re.sub(r"^.*/\?d=|\?.*", "", cell)) if is_address else cell).replace("\\", "/")


def _parts(path: str) -> _Parts:
    return tuple(part for part in visible(path).casefold().split("/") if part not in ("", "."))


def _unpadded(path: str) -> _Parts:
    """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
    return _parts(re.sub(r"(^|/)0+(?=\d+(\.\w+)?$)", r"\1", path.removesuffix(".0")))


def _words(path: str) -> _Parts:
    name = re.sub(r"^([^\W\d]+)(\d+)$", r"\1 \2", "".join(_unpadded(path)[-1:]))  # img007
    return tuple(word.lstrip("0") for word in re.findall(r"[^\W_]+", name))
