"""Find the image files under a folder, and notice when files have changed.

The walk passes over the litter that systems and tools leave. It also finds segmentation masks
that lie beside their photos, and would pass for more photos.
"""

import fnmatch
import glob
import hashlib
import math
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from finetune_app.core.errors import UserError, counted
from finetune_app.data.images import dicom, formats
from finetune_app.data.images.formats import UnreadableImage, opened, read_file
from finetune_app.data.images.levels import is_deep_grey
from finetune_app.data.text import normalized

_MAX_DEPTH = 100
_LITTER = {
    "__macosx",
    "icon\r",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "dicomdir",
    "__pycache__",
    # Synology and QNAP
    "@eadir",
    "#recycle",
    "#snapshot",
    "@recycle",
    "@recently-snapshot",
    "@__thumb",
}
# The names and extensions of what comes with a data set and is plainly no image.
_DOCUMENT = re.compile(
    r"licen[sc]e|readme|\.(md|txt|csv|tsv|json|jsonl|ndjson|xml|yaml|yml|xls|xlsx|ods|py|ipynb)"
)

_MASK_WORDS = (
    r"masks?|gt|ground[ _-]?truths?|seg|segmentation(?:s|class|object)?|labels?|annotations?"
    r"|trimaps?"
)
_MASK_SUFFIX = re.compile(rf"(?P<photo>.+)(?P<suffix>[ _.-](?:{_MASK_WORDS}))", re.I)
_MASK_FOLDER = re.compile(rf"(?:^|/)(?P<name>{_MASK_WORDS})(?:/|$)", re.I)
_MAX_MASKS_OPENED = 8
# A mask has a few flat values that fill most of it, and perhaps soft edges between them.
_FLAT_VALUES = 4
_FLAT_SHARE = 0.9
# A mask that holds the number of each pixel's class stays below this level, and looks black.
_NEARLY_BLACK = 32


class Walker:
    """Lists images, and counts the files that it passes over so that none is dropped in silence."""

    def __init__(self, exclude: Sequence[str] = (), ignoring: Iterable[Path] = ()) -> None:
        """`ignoring` are files that need no warning, such as the label files."""
        self.excluded = Globs(exclude)
        self.broken_links: set[str] = set()
        self._ignored = {os.path.abspath(path) for path in ignoring}
        self._skipped_extensions: Counter[str] = Counter()
        self._first_skipped = ""

    def names(self, root: Path) -> Iterator[str]:
        """Each image's path from `root`, in order. Broken links are among them."""
        return self._walk(str(root), "", (os.path.realpath(root),))

    def warnings(self) -> list[str]:
        warnings = [f"Nothing fits '{text}' in data.exclude." for text in self.excluded.unused]
        skipped = self._skipped_extensions
        if skipped:
            counts = ", ".join(f"{count} {name}" for name, count in skipped.most_common(10))
            if not formats.READS_HEIC and formats.HEIC_EXTENSIONS & skipped.keys():
                advice = formats.HEIC_ADVICE
            else:
                advice = f"Convert any images to one of {', '.join(formats.FORMATS)}"
            warnings.append(
                f"Left out {counted(skipped.total(), 'file')} in formats that are not read: "
                f"{counts} (such as {self._first_skipped}). {advice}."
            )
        return warnings

    def _walk(self, folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        """`ancestors` has the real paths down to this folder, to notice links that lead back up."""
        if len(ancestors) > _MAX_DEPTH + 1:
            top_folder = Path(ancestors[0], prefix.partition("/")[0])
            raise UserError(
                f"{top_folder} holds folders nested over {_MAX_DEPTH} deep, which is the limit. "
                "Flatten them, or leave them out."
            )
        for entry in _entries(folder):
            name = prefix + entry.name
            if self.excluded.fit(name):
                continue
            is_link = entry.is_symlink()
            # `entry.is_dir` needs no system call, but it raises for a loop of links.
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
            if is_folder:
                target = os.path.realpath(entry)
                if is_link and any(Path(path).is_relative_to(target) for path in ancestors):
                    continue
                yield from self._walk(entry.path, f"{name}/", (*ancestors, target))
            elif _is_image(entry):
                if is_link and not os.path.exists(entry):
                    self.broken_links.add(name)
                yield name
            else:
                self._count_skipped(entry)

    def _count_skipped(self, entry: os.DirEntry[str]) -> None:
        extension = _extension(entry)
        if _DOCUMENT.fullmatch(extension or entry.name.lower()):
            return
        if os.path.abspath(entry) in self._ignored:
            return
        self._skipped_extensions[extension or "no extension"] += 1
        self._first_skipped = self._first_skipped or entry.path


class Globs:
    """A glob fits a path if it fits any run of its parts, in any letter case."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.patterns: dict[str, re.Pattern[str]] = {}
        for text in globs:
            bare = re.sub(r"^(\./|\*\*/|/)+|/+$", "", normalized(text))
            # The path is matched between slashes, so that a run starts and ends at one.
            self.patterns[text] = re.compile(fnmatch.translate(f"*/{bare}/*"), re.I)
        self.unused = dict.fromkeys(globs)  # those that have fitted nothing so far, in order

    def fit(self, name: str) -> bool:
        fits = False
        for text, pattern in self.patterns.items():
            if pattern.match(f"/{normalized(name)}/"):
                self.unused.pop(text, None)
                fits = True
        return fits


def existing_folder(path: str | Path, what: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{what} {problem}: {folder.absolute()}")
    return folder


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(str(folder)) if os.path.isdir(entry)]


def all_files(root: Path) -> Iterator[str]:
    """Every file under a folder, in order, also behind links."""
    visited = set()
    for folder, folder_names, file_names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in visited:
            folder_names.clear()
            continue
        visited.add(real_path)
        folder_names.sort()
        for name in sorted(file_names):
            yield os.path.join(folder, name)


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


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """By name, without hidden files and litter."""
    with os.scandir(folder) as entries:
        kept = [
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name.lower() not in _LITTER
        ]
    return sorted(kept, key=lambda entry: entry.name)


def _extension(entry: os.DirEntry[str]) -> str:
    return os.path.splitext(entry.name)[1].lower()


def _is_image(entry: os.DirEntry[str]) -> bool:
    extension = _extension(entry)
    if extension in formats.EXTENSIONS:
        return True
    # Scanners name their DICOM files by a number or an id with dots, without an extension.
    if not extension.strip(".0123456789") and entry.is_file():
        with suppress(OSError), open(entry, "rb") as file:
            return dicom.is_dicom(file.read(dicom.HEADER_BYTES))
    return False


def find_masks(root: Path, names: Sequence[str]) -> tuple[set[str], list[str]]:
    """The files that are masks by both name and look, and warnings about all such pairs."""
    masks: set[str] = set()
    warnings = []
    for pattern, pairs in _mask_pairs(names).items():
        sample = pairs[:: math.ceil(len(pairs) / _MAX_MASKS_OPENED)]
        masks_are_flat = [_is_flat(root / mask) for mask, _ in sample]
        photos_are_flat = [_is_flat(root / photo) for _, photo in sample]
        first_mask, first_photo = pairs[0]
        example = f"such as {first_mask} beside {first_photo}"
        if all(masks_are_flat) and not any(photos_are_flat):
            masks.update(mask for mask, _ in pairs)
            warnings.append(
                f"Left out {counted(len(pairs), 'mask')} of other images, {example}. "
                f"'data.exclude=[{pattern}]' leaves them out without this warning."
            )
        elif pattern.startswith("*") or any(masks_are_flat):  # a folder `mask/` can be a class
            warnings.append(
                f"{counted(len(pairs), 'image', 'pair')} up with another of the same name, "
                f"{example}. If they are masks or copies, leave them out with "
                f"'data.exclude=[{pattern}]'."
            )
    return masks, warnings


def look_like_masks(root: Path, names: Sequence[str]) -> bool:
    """For images whose photos are not at hand. Drawings are flat too, so that is not enough."""

    def is_mask(name: str) -> bool:
        path = f"{root.resolve().name}/{posixpath.splitext(name)[0]}"
        has_mask_name = _MASK_FOLDER.search(posixpath.dirname(path)) or _MASK_SUFFIX.fullmatch(path)
        return _is_flat(root / name) and bool(has_mask_name or _is_nearly_black(root / name))

    sample = names[:: 1 + len(names) // _MAX_MASKS_OPENED]
    return bool(sample) and all(is_mask(name) for name in sample)


def photo_near(root: Path, mask: str) -> Path | None:
    """A photo of the mask's name, in a folder beside `root`."""
    stem = glob.escape(Path(mask).stem)
    parent = root.resolve().parent
    for file in chain(parent.glob(f"*/{stem}.*"), parent.glob(f"*/*/{stem}.*")):
        if file.suffix.lower() in formats.EXTENSIONS and not _is_flat(file):
            return file
    return None


def _mask_pairs(names: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """The pairs (mask, photo) that the names suggest, under a glob for each kind of mask.

    The photo `a.jpg` pairs up with `a.png`, with `a_mask.png`, and with `masks/a.png`.
    """
    files_by_base: dict[str, list[str]] = {}  # by the path without its extension
    for name in names:
        files_by_base.setdefault(posixpath.splitext(name)[0], []).append(name)

    pairs = defaultdict(list)
    in_mask_folders = {}  # for each file, the name of that folder and the stem of its photo
    for base, files in files_by_base.items():
        if len(files) > 1:
            photo = _likeliest_photo(files)
            for file in files:
                if file != photo:
                    pairs[f"*{file.removeprefix(base)}"].append((file, photo))
            continue
        [file] = files
        suffixed = _MASK_SUFFIX.fullmatch(base)
        photo_base = suffixed["photo"] if suffixed else base
        if suffixed and photo_base in files_by_base:
            pairs[f"*{suffixed['suffix']}.*"].append((file, files_by_base[photo_base][0]))
        elif mask_folder := _MASK_FOLDER.search(base.rpartition("/")[0]):
            in_mask_folders[file] = (mask_folder["name"], posixpath.basename(photo_base))

    if in_mask_folders:
        photo_by_stem = {
            posixpath.basename(base): files[0]
            for base, files in files_by_base.items()
            if files[0] not in in_mask_folders
        }
        for file, (folder, stem) in in_mask_folders.items():
            if stem in photo_by_stem:
                pairs[folder].append((file, photo_by_stem[stem]))
    return pairs


def _likeliest_photo(files: list[str]) -> str:
    """Of files that differ only in their extension. Masks are saved without loss, mostly as PNG."""
    for file in files:
        if posixpath.splitext(file)[1].lower().startswith(".jp"):
            return file
    for file in files:
        if not file.lower().endswith((".png", ".gif")):
            return file
    return files[0]


def _is_flat(path: Path) -> bool:
    try:
        with opened(read_file(path)) as image:
            if is_deep_grey(image):  # in RGB, all of its values above 255 would be one
                counts = np.unique(np.asarray(image), return_counts=True)[1].tolist()
            else:
                colours = image.convert("RGB").getcolors(256) or []  # None if there are more
                counts = [count for count, _ in colours]
    except UnreadableImage:
        return False
    return sum(sorted(counts)[-_FLAT_VALUES:]) >= _FLAT_SHARE * image.width * image.height


def _is_nearly_black(path: Path) -> bool:
    with opened(read_file(path)) as image:
        return bool(0 < np.asarray(image.convert("L")).max() < _NEARLY_BLACK)
