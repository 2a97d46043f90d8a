"""`finetune-app explain`: a picture for each image of where the model looked."""

import csv
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TextIO

import torch
from PIL.PngImagePlugin import PngInfo

from finetune_app.data.decode import UnreadableImage, decode, read_file, upright
from finetune_app.inference.inputs import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner
from finetune_app.review.heat import heat_picture
from finetune_app.review.pictures import Drawn
from finetune_app.review.spot_pictures import spot_picture
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, suggestion
from finetune_app.runtime.files import replacing
from finetune_app.runtime.outputs import HEAT_MAP_MARK, may_write
from finetune_app.runtime.spreadsheet import as_text

_LONGEST_SIDE = 4096  # of a picture, which takes 40 bytes a pixel to draw


def explain_images(
    predictor: Predictor,
    inputs: Sequence[Path],
    label: str | None,
    folder: Path,
    listing: TextIO,
    full_resolution: bool = False,
) -> int:
    """Writes the pictures to `folder` and a CSV row for each. Returns how many were unreadable."""
    task, preprocessing = predictor.task, predictor.preprocessing
    scanner = Scanner(predictor, full_resolution) if full_resolution or predictor.is_local else None
    classes, columns = task.classes, task.columns
    named = columns | {name: slice(at, at + 1) for at, name in enumerate(classes)}
    if label and label not in named:
        raise UserError(f"The model has no '{label}'. {suggestion(label, classes)}")
    wanted = [named[label]] if label else list(columns.values())

    def draw(content: bytes) -> list[Drawn]:
        image = upright(content, preprocessing)
        if scanner:
            scan = scanner.scan(content)
            return [spot_picture(scan, image, among, _LONGEST_SIDE) for among in wanted]
        decoded = torch.tensor(decode(content, preprocessing))
        return [heat_picture(predictor, decoded, image, among, _LONGEST_SIDE) for among in wanted]

    paths = list(find_images(inputs)[0])  # before any is written, as `folder` may be among them
    table, unreadable = csv.writer(listing), 0
    table.writerow(["path", "label", "heat_map", "peak_x", "peak_y"])
    taken = {path.resolve() for path in paths}
    (mark := PngInfo()).add_text("Software", HEAT_MAP_MARK)
    for path in paths:
        try:
            drawn = draw(read_file(path))
        except UnreadableImage as reason:
            terminal.say(f"Cannot read {path}: {reason}", stderr=True)
            unreadable += 1
            continue
        for picture, output, peak in drawn:
            target = _free_name(folder, path, taken)
            with replacing(target) as scratch:
                picture.save(scratch, "PNG", compress_level=1, pnginfo=mark)
            table.writerow([*map(as_text, (str(path), classes[output], str(target))), *peak])
    return unreadable


def _free_name(folder: Path, path: Path, taken: set[Path]) -> Path:
    """Never that of an input, of another input's picture, or of a file that is no heat map."""
    names = (f"{path.stem}-heat{n if n > 1 else ''}.png" for n in count(1))
    free = (folder / name for name in names if (folder / name).resolve() not in taken)
    target = next(path for path in free if may_write(path, "heat map"))
    taken.add(target.resolve())
    return target
