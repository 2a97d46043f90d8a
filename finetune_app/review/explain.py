"""`finetune-app explain`: a picture for each image of where the model looked."""

import csv
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TextIO

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from finetune_app.data.decode import UnreadableImage, decode, read_file, upright
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.heads.patches import patch_head
from finetune_app.inference.inputs import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner
from finetune_app.models.model_folder import Classifier
from finetune_app.review.heat import heat_map
from finetune_app.review.pictures import over_original, overlay
from finetune_app.review.relevance import Score
from finetune_app.review.spot_pictures import SPOTS_SHOWN, spot_picture
from finetune_app.runtime import hardware, terminal
from finetune_app.runtime.errors import UserError, suggestion
from finetune_app.runtime.files import replacing
from finetune_app.runtime.outputs import HEAT_MAP_MARK, may_write
from finetune_app.runtime.spreadsheet import as_text
from finetune_app.tasks.registry import stored_task

_LONGEST_SIDE = 4096  # of a picture, which takes 40 bytes a pixel to draw

_Wanted = Sequence[int | slice]  # outputs, or those of which the likeliest is meant
_Drawn = tuple[Image.Image, int, tuple[int, int]]  # a picture, its output, and its peak (x, y)


class Explainer:
    """Draws heat maps for one model folder."""

    def __init__(self, classifier: Classifier, device: torch.device) -> None:
        self._module = classifier.module.requires_grad_(False).to(device)
        self._preprocessing, self._device = classifier.preprocessing, device
        self.task = stored_task(classifier.task, classifier.classes)

    def heat(self, decoded: torch.Tensor, output: int | slice | None) -> tuple[torch.Tensor, int]:
        """The heat over the model's input, and the output that it explains: of several the top."""
        image = self._preprocessing.centre_view(decoded[None].to(self._device))[0]
        if not isinstance(output, int):
            output = self.task.likeliest(self._outputs(image)[0], output or slice(None))
        return heat_map(self._module, image, self._score(image, output)), output

    @torch.no_grad()
    def _outputs(self, image: torch.Tensor) -> np.ndarray:
        outputs: np.ndarray = self._module(image[None].clone()).float().cpu().numpy()
        return outputs

    def _score(self, image: torch.Tensor, output: int) -> Score:
        if not self.task.numbers[output]:
            return lambda outputs: self.task.evidence(outputs, output)
        # A number has no "for" and "against", so explain how it differs from a blank image's. The
        # difference is scaled to a few units, like a sure logit.
        blank = image.mean((1, 2), keepdim=True).expand_as(image)
        difference = float((self._outputs(image) - self._outputs(blank))[0, output]) or 1.0
        return lambda outputs: outputs[:, output] * (4 / difference)


def explain_images(
    classifier: Classifier,
    inputs: Sequence[Path],
    label: str | None,
    folder: Path,
    listing: TextIO,
    full_resolution: bool = False,
) -> int:
    """Writes the pictures to `folder` and a CSV row for each. Returns how many were unreadable."""
    classes, preprocessing = classifier.classes, classifier.preprocessing
    explainer = Explainer(classifier, hardware.inference_device())
    draw = partial(_heat_pictures, explainer, preprocessing)
    if full_resolution or patch_head(classifier.module):
        predictor = Predictor(classifier.module, explainer.task, preprocessing)
        draw = partial(_spot_pictures, Scanner(predictor, full_resolution), preprocessing)
    columns = explainer.task.columns
    named: dict[str, int | slice] = columns | {name: at for at, name in enumerate(classes)}
    if label and label not in named:
        raise UserError(f"The model has no '{label}'. {suggestion(label, classes)}")
    wanted = [named[label]] if label else list(columns.values())
    paths = list(find_images(inputs)[0])  # before any is written, as `folder` may be among them
    table, unreadable = csv.writer(listing), 0
    table.writerow(["path", "label", "heat_map", "peak_x", "peak_y"])
    taken = {path.resolve() for path in paths}
    (mark := PngInfo()).add_text("Software", HEAT_MAP_MARK)
    for path in paths:
        try:
            drawn = list(draw(read_file(path), wanted))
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


def _heat_pictures(
    explainer: Explainer, preprocessing: Preprocessing, content: bytes, wanted: _Wanted
) -> Iterator[_Drawn]:
    image, decoded = upright(content, preprocessing), decode(content, preprocessing)
    width, height = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    for among in wanted:
        heat, output = explainer.heat(torch.tensor(decoded), among)
        placed = over_original(heat, image.size, preprocessing)
        y, x = divmod(int(placed.argmax()), image.width)
        yield overlay(image, placed), output, (x * width // image.width, y * height // image.height)


def _spot_pictures(
    scanner: Scanner, preprocessing: Preprocessing, content: bytes, wanted: _Wanted
) -> Iterator[_Drawn]:
    scan, image = scanner.scan(content), upright(content, preprocessing)
    for among in wanted:
        output = among if isinstance(among, int) else scan.task.likeliest(scan.row[:-1], among)
        spots = scan.spots(SPOTS_SHOWN, output)
        peak = (spots[0]["x"], spots[0]["y"]) if spots else (0, 0)
        yield spot_picture(image, scan, output, spots, _LONGEST_SIDE), output, peak


def _free_name(folder: Path, path: Path, taken: set[Path]) -> Path:
    """Never that of an input, of another input's picture, or of a file that is no heat map."""
    names = (f"{path.stem}-heat{n if n > 1 else ''}.png" for n in count(1))
    free = (folder / name for name in names if (folder / name).resolve() not in taken)
    target = next(path for path in free if may_write(path, "heat map"))
    taken.add(target.resolve())
    return target
