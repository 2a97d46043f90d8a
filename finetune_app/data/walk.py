"""Find the image files under a folder, past the litter that systems and tools leave."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from finetune_app.data.decode import EXTENSIONS, FORMATS
from finetune_app.runtime.errors import UserError

_LITTER = {
    *("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__pycache__"),
    *("$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
}
# Names and extensions of what comes with a data set and is plainly no image.
_NOTES = {"license", "licence", "readme", ".md", ".txt"}


def entries(folder: Path) -> list[Path]:
    with os.scandir(folder) as found:
        names = sorted(entry.name for entry in found)
    return [folder / name for name in names if name[0] != "." and name.lower() not in _LITTER]


def existing_folder(path: str | Path, what: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{what} {problem}: {folder.absolute()}")
    return folder


class Walker:
    """Counts the files that it passes over, so that none is dropped in silence."""

    def __init__(self, ignoring: Path | None = None) -> None:
        self._ignoring = ignoring and ignoring.absolute()
        self._passed_over: Counter[str] = Counter()
        self._example: Path | None = None

    def images(self, path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
        if path.is_dir():
            real = path.resolve()
            # A link back to a folder on the way here would list images twice, or without end.
            if not any(parent.is_relative_to(real) for parent in above):
                for entry in entries(path):
                    yield from self.images(entry, above | {real})
        elif path.suffix.lower() in EXTENSIONS:
            yield path
        elif (path.suffix or path.name).lower() not in _NOTES and path.absolute() != self._ignoring:
            self._passed_over[path.suffix.lower() or "no extension"] += 1
            self._example = self._example or path

    def warnings(self) -> list[str]:
        if not self._passed_over:
            return []
        counts = ", ".join(f"{count} {kind}" for kind, count in self._passed_over.most_common())
        return [
            f"Left out {self._passed_over.total()} file(s) in formats that are not read: {counts} "
            f"(such as {self._example}). Convert any images to one of {', '.join(FORMATS)}."
        ]
