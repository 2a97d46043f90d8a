"""Find the image that a row of a label file means."""

import os
import posixpath
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from finetune_app.data.labels.table import TableError
from finetune_app.data.layout import split_of
from finetune_app.data.samples import visible


class Locator:
    """Knows the images under a root by their paths, and by the endings of those."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        self._root, self._images, self._known = root, images, set(images)

    def find(self, written: str, line: int, folder: str = "", split: str = "") -> str | None:
        """The path from the root. `folder` is tried first, and `split` settles a tie."""
        path = written.replace("\\", "/")
        for candidate in (posixpath.join(folder, path), path):
            if candidate in self._known:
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
    def _by_name(self) -> dict[str, list[tuple[str, list[str]]]]:
        """Each image with its folders, under its name with and without the extension."""
        index: dict[str, list[tuple[str, list[str]]]] = {}
        for image in self._images:
            *folders, name = _parts(image)
            for spelling in (name, posixpath.splitext(name)[0]):
                index.setdefault(spelling, []).append((image, folders))
        return index


def _parts(path: str) -> list[str]:
    return [part for part in visible(path).casefold().split("/") if part not in ("", ".")]
