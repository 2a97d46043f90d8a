"""Notice segmentation masks that lie beside their photos, and would pass for more photos."""

import posixpath
import re
from collections.abc import Sequence
from glob import escape
from itertools import chain
from pathlib import Path

import numpy as np

from finetune_app.data.formats import EXTENSIONS, UnreadableImage, opened, read_file
from finetune_app.data.levels import is_deep_grey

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
