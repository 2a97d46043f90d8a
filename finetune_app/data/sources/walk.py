"""Notice segmentation masks that lie beside their photos, and would pass for more photos."""

import fnmatch
import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import escape
from itertools import chain
from pathlib import Path

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError
from finetune_app.data.images import dicom, formats
from finetune_app.data.images.formats import EXTENSIONS, UnreadableImage, opened, read_file
from finetune_app.data.images.levels import is_deep_grey
from finetune_app.data.text import normalized

# Find the image files under a folder, past the litter that systems and tools leave.


MAX_DEPTH = 100

_LITTER = {
    *("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "dicomdir", "icon\r", "__pycache__"),
    *("$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
}
# Names and extensions of what comes with a data set and is plainly no image.
_NOTES = {
    *("license", "licence", "readme", ".md", ".txt", ".csv", ".tsv", ".json", ".jsonl"),
    *(".ndjson", ".xml", ".yaml", ".yml", ".xls", ".xlsx", ".ods", ".py", ".ipynb"),
}


def existing_folder(path: str | Path, what: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{what} {problem}: {folder.absolute()}")
    return folder


def file_state(path: str | Path) -> tuple[int, int, int, int]:
    """Changes whenever the content at this path may have. It starts with the size.

    A copy can keep the size and mtime, but not the ctime. Files that were written in the same
    instant share all three, and differ in their inode once a link or a folder's name swaps them.
    """
    stat = os.stat(path)
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def stamp_of(paths: Iterable[str | Path]) -> str:
    """Changes whenever one of these files may have. Some may be missing."""
    stamp = hashlib.sha256()
    for path in paths:
        stamp.update(ascii(os.path.abspath(path)).encode())
        with suppress(OSError):
            stamp.update(ascii(file_state(path)).encode())
    return stamp.hexdigest()


def all_files(root: Path) -> Iterator[str]:
    """Every file under a folder, in order, also behind links."""
    visited = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            inner.clear()
            continue
        visited.add(real)
        inner.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))


class Globs:
    """A glob fits a path if it fits any run of its parts, in any letter case."""

    def __init__(self, globs: Sequence[str]) -> None:
        bare = {glob: re.sub(r"^(\./|\*\*/|/)+|/+$", "", normalized(glob)) for glob in globs}
        # The path is matched between slashes, so that a run starts and ends at one.
        self.patterns = {g: re.compile(fnmatch.translate(f"*/{bare[g]}/*"), re.I) for g in globs}
        self.unused = dict.fromkeys(globs)

    def fit(self, name: str) -> bool:
        fitting = [g for g, own in self.patterns.items() if own.match(f"/{normalized(name)}/")]
        for glob in fitting:
            self.unused.pop(glob, None)
        return bool(fitting)


class Walker:
    """Counts the files that it passes over, so that none is dropped in silence."""

    def __init__(self, config: DataConfig | None = None, ignoring: Iterable[Path] = ()) -> None:
        config = config or DataConfig()
        self.excluded = Globs(config.exclude)
        self.broken_links: set[str] = set()
        self._ignoring = {os.path.abspath(path) for path in ignoring}
        self._passed_over: Counter[str] = Counter()
        self._example = ""

    def names(self, root: Path) -> Iterator[str]:
        """Each image's path from `root`, in order. Broken links are among them."""
        return self._under(str(root), "", (os.path.realpath(root),))

    def _under(self, folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        """`above` has the real paths down to this folder, to notice links that lead back up."""
        if len(above) > MAX_DEPTH + 1:
            raise UserError(
                f"{Path(above[0], prefix.partition('/')[0])} holds folders nested over {MAX_DEPTH} "
                "deep, which is the limit. Flatten them, or leave them out."
            )
        for entry in _entries(folder):
            if self.excluded.fit(name := prefix + entry.name):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                real = os.path.realpath(entry)
                if not (entry.is_symlink() and any(Path(p).is_relative_to(real) for p in above)):
                    yield from self._under(entry.path, f"{name}/", (*above, real))
            elif _is_image(entry, extension := os.path.splitext(entry.name)[1].lower()):
                if entry.is_symlink() and not os.path.exists(entry):
                    self.broken_links.add(name)
                yield name
            elif (extension or entry.name.lower()) not in _NOTES and (
                os.path.abspath(entry) not in self._ignoring
            ):
                self._passed_over[extension or "no extension"] += 1
                self._example = self._example or entry.path

    def warnings(self) -> list[str]:
        warnings = [f"Nothing fits '{glob}' in data.exclude." for glob in self.excluded.unused]
        if self._passed_over:
            counts = ", ".join(f"{n} {kind}" for kind, n in self._passed_over.most_common(10))
            advice = f"Convert any images to one of {', '.join(formats.FORMATS)}"
            if not formats.READS_HEIC and formats.HEIC_EXTENSIONS & self._passed_over.keys():
                advice = formats.HEIC_ADVICE
            warnings.append(
                f"Left out {self._passed_over.total()} file(s) in formats that are not read: "
                f"{counts} (such as {self._example}). {advice}."
            )
        return warnings


def _is_image(entry: os.DirEntry[str], extension: str) -> bool:
    """Scanners name their DICOM files by a number or an id with dots, without an extension."""
    if extension in formats.EXTENSIONS:
        return True
    if not extension.strip(".0123456789") and entry.is_file():
        with suppress(OSError), open(entry, "rb") as file:
            return dicom.is_dicom(file.read(dicom.HEADER_BYTES))
    return False


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(str(folder)) if os.path.isdir(entry)]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        kept = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: entry.name)


# Notice segmentation masks that lie beside their photos, and would pass for more photos.


_WORDS = (
    r"masks?|gt|ground[ _-]?truths?|seg|segmentation(?:s|class|object)?|labels?|annotations?"
    r"|trimaps?"
)
_MASK_ENDING = re.compile(rf"(.+)([ _.-](?:{_WORDS}))", re.I)
_MASK_FOLDER = re.compile(rf"(?:^|/)({_WORDS})(?:/|$)", re.I)
_PAIRS_LOOKED_AT = 8
# A mask has a few flat values, and perhaps soft edges between them.
_FLAT_VALUES, _FLAT_SHARE = 4, 0.9
_CLASS_NUMBERS = 32  # a mask that holds the number of each pixel's class looks black


def find_masks(root: Path, names: Sequence[str]) -> tuple[set[str], list[str]]:
    """The files that are masks by both name and look, and warnings about all such pairs."""
    masks: set[str] = set()
    warnings = []
    for glob, pairs in _pairs_by_name(names).items():
        some = pairs[:: -(-len(pairs) // _PAIRS_LOOKED_AT)]
        looks = [(_is_flat(root / mask), _is_flat(root / photo)) for mask, photo in some]
        example = "such as {} beside {}".format(*pairs[0])
        if all(mask and not photo for mask, photo in looks):
            masks.update(mask for mask, _ in pairs)
            warnings.append(
                f"Left out {len(pairs)} mask(s) of other images, {example}. "
                f"'data.exclude=[{glob}]' leaves them out without this warning."
            )
        elif glob.startswith("*") or any(mask for mask, _ in looks):  # `mask/` can be a class
            warnings.append(
                f"{len(pairs)} image(s) pair up with another of the same name, {example}. If they "
                f"are masks or copies, leave them out with 'data.exclude=[{glob}]'."
            )
    return masks, warnings


def look_like_masks(root: Path, names: Sequence[str]) -> bool:
    """For images whose photos are not at hand. Drawings are flat too, so that is not enough."""

    def is_mask(name: str) -> bool:
        path = f"{root.resolve().name}/{posixpath.splitext(name)[0]}"
        is_named = _MASK_FOLDER.search(posixpath.dirname(path)) or _MASK_ENDING.fullmatch(path)
        return _is_flat(root / name) and bool(is_named or _is_nearly_black(root / name))

    some = names[:: 1 + len(names) // _PAIRS_LOOKED_AT]
    return bool(some) and all(map(is_mask, some))


def photo_near(root: Path, mask: str) -> Path | None:
    """A photo of the mask's name, in a folder beside `root`."""
    stem, above = escape(Path(mask).stem), root.resolve().parent
    files = chain(above.glob(f"*/{stem}.*"), above.glob(f"*/*/{stem}.*"))
    return next((f for f in files if f.suffix.lower() in EXTENSIONS and not _is_flat(f)), None)


def _is_nearly_black(path: Path) -> bool:
    with opened(read_file(path)) as image:
        return bool(0 < np.asarray(image.convert("L")).max() < _CLASS_NUMBERS)


def _pairs_by_name(names: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """(mask, photo) under a glob for the masks."""
    by_path: dict[str, list[str]] = {}
    for name in names:
        by_path.setdefault(posixpath.splitext(name)[0], []).append(name)
    pairs: dict[str, list[tuple[str, str]]] = {}
    in_mask_folders = []
    for path, files in by_path.items():
        folder, _, stem = path.rpartition("/")
        if len(files) > 1:
            # Masks are saved without loss, mostly as PNG.
            photo = min(files, key=lambda file: file.lower().endswith((".png", ".gif")))
            photo = next((file for file in files if ".jp" in file[len(path) :].lower()), photo)
            for other in (file for file in files if file != photo):
                pairs.setdefault(f"*{other[len(path) :]}", []).append((other, photo))
        elif (ending := _MASK_ENDING.fullmatch(path)) and ending[1] in by_path:
            pairs.setdefault(f"*{ending[2]}.*", []).append((files[0], by_path[ending[1]][0]))
        elif inside := _MASK_FOLDER.search(folder):
            plain = ending[1].rpartition("/")[2] if ending else stem
            in_mask_folders.append((inside[1], files[0], plain))
    if in_mask_folders:
        taken = {file for _, file, _ in in_mask_folders}
        photos = {p.rpartition("/")[2]: f[0] for p, f in by_path.items() if f[0] not in taken}
        for folder, file, stem in in_mask_folders:
            if stem in photos:
                pairs.setdefault(folder, []).append((file, photos[stem]))
    return pairs


def _is_flat(path: Path) -> bool:
    try:
        with opened(read_file(path)) as image:
            if is_deep_grey(image):  # in RGB, all of its values above 255 would be one
                counts = np.unique(np.asarray(image), return_counts=True)[1].tolist()
            else:
                counts = [count for count, _ in image.convert("RGB").getcolors(256) or []]
    except UnreadableImage:
        return False
    return sum(sorted(counts)[-_FLAT_VALUES:]) >= _FLAT_SHARE * image.width * image.height
