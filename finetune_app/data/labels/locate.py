"""Find the image that a row of a label file means."""

import os
import posixpath
from collections.abc import Container, Iterable
from functools import cached_property
from pathlib import Path

from finetune_app.config import DataConfig
from finetune_app.data.labels.table import TableError
from finetune_app.data.layout import split_of
from finetune_app.data.samples import visible
from finetune_app.data.walk import Walker

# Each image with its folders, under its name with and without the extension.
_Index = dict[str, list[tuple[str, list[str]]]]


class Locator:
    """Knows the images under a root by their paths, and by the endings of those."""

    def __init__(self, root: Path, walker: Walker, config: DataConfig) -> None:
        self._root, self._walker, self._config = root, walker, config

    @cached_property
    def images(self) -> dict[str, None]:
        """In order. Walked at the first use, so that a fault in the table shows at once."""
        names = list(self._walker.names(self._root))
        return dict.fromkeys(name for name in names if name not in self._walker.broken_links)

    def unlisted(self, listed: Container[str]) -> list[str]:
        """None where all rows gave absolute paths: the root may then be any folder, and huge."""
        return [image for image in vars(self).get("images", ()) if image not in listed]

    def is_excluded(self, found: str | None, written: str) -> bool:
        """Whether `data.exclude` takes a row's image, which the row may name by an id alone."""
        path = written.replace("\\", "/")
        if self._walker.excluded.fit(found or path):
            return True
        return (
            not found
            and bool(self._config.exclude)
            and "".join(_parts(path)[-1:]) in self._excluded
        )

    def find(self, written: str, line: int, folder: str = "", split: str = "") -> str | None:
        """The path from the root. `folder` is tried first, and `split` settles a tie."""
        path = written.replace("\\", "/")
        for candidate in (posixpath.join(folder, path), path):
            if not os.path.isabs(candidate) and candidate in self.images:
                return candidate
        if os.path.isfile(whole := os.path.join(self._root.absolute(), path)):
            base = self._root.absolute()
            if not Path(whole).is_relative_to(base):  # `..` leaves a linked root through its target
                base = self._root.resolve()
            return Path(os.path.relpath(whole, base)).as_posix()

        parts = _parts(path)
        namesakes = self._by_name.get(parts[-1], []) if parts else []
        for dropped in range(len(parts) if namesakes else 0):
            folders = parts[dropped:-1]
            matches = [
                (n, own) for n, own in namesakes if own[len(own) - len(folders) :] == folders
            ]
            # Folders that the row names above the root may go, but it must then name a whole path.
            complete = [name for name, own in matches if own == folders]
            names = complete if complete or dropped else [name for name, _ in matches]
            if len(names) > 1 and split:
                names = [n for n in names if split in map(split_of, n.split("/")[:-1])] or names
            if len(names) > 1:
                raise TableError(
                    f"'{written}' on line {line} could be {' or '.join(names[:3])}. Write its "
                    "whole path from data.root, with the extension, or narrow the images down with "
                    "data.root or data.exclude."
                )
            if names:
                return names[0]
        return None

    @cached_property
    def _by_name(self) -> _Index:
        return _index(self.images)

    @cached_property
    def _excluded(self) -> _Index:
        return _index(name for name in Walker().names(self._root) if name not in self.images)


def _index(images: Iterable[str]) -> _Index:
    index: _Index = {}
    for image in images:
        *folders, name = _parts(image)
        for spelling in (name, posixpath.splitext(name)[0]):
            index.setdefault(spelling, []).append((image, folders))
    return index


def _parts(path: str) -> list[str]:
    return [part for part in visible(path).casefold().split("/") if part not in ("", ".")]
