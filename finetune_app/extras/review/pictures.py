"""A patch model's own map over an image, with its strongest spots ringed and enlarged."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.inference.spots import Scan

# The pictures that explain a run: thumbnails, model inputs and heat laid over a photo.


THUMBNAIL_SIDE = 160
# Red through orange to pale yellow, so that hotter is also lighter.
_RAMP = np.array([[200, 20, 40], [240, 70, 20], [255, 160, 0], [255, 250, 150]])
_SEEN, _UNSEEN = 0.7, 0.25  # of a pixel's brightness


class Drawn(NamedTuple):
    """Where a model looked in an image."""

    picture: Image.Image
    output: int  # the one that it explains
    peak: tuple[int, int]  # (x, y) in the image's own pixels


def thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> str:
    """A small JPEG in base64, so that a report needs nothing but the run folder."""
    shrunk(image, side).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()


def shrunk(image: Image.Image, side: int) -> Image.Image:
    small = image.copy()
    small.thumbnail((side, side))
    return small


def as_image(inputs: torch.Tensor, preprocessing: Preprocessing) -> Image.Image:
    """One normalised input (C, H, W), back in colours. The first three bands stand for those."""
    pixels = inputs.permute(1, 2, 0).numpy() * preprocessing.std + preprocessing.mean
    pixels = pixels.take(range(3), 2, mode="wrap")
    return Image.fromarray((pixels * 255).round().clip(0, 255).astype(np.uint8))


def over_original(
    heat: torch.Tensor, size: tuple[int, int], preprocessing: Preprocessing
) -> np.ndarray:
    """An input's heat in the pixels of its (width, height) image, and -1 where that was cut off."""
    left, top, right, bottom = preprocessing.seen_box(*size)
    across, down = heat.shape[1] / (right - left), heat.shape[0] / (bottom - top)
    to_input = (across, 0, -left * across, 0, down, -top * down)
    placed = Image.fromarray(heat.cpu().numpy()).transform(
        size, Image.Transform.AFFINE, to_input, Image.Resampling.BILINEAR, fillcolor=-1
    )
    return np.asarray(placed)


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """The image in grey, so that all colour is heat, and dark where the model does not see it."""
    strength = np.sqrt(heat.clip(0) / max(heat.max(), 1e-12))
    levels = Image.fromarray((strength * 255).astype(np.uint8))
    steps, stops = np.linspace(0, 1, 256), np.linspace(0.25, 1, len(_RAMP))
    colours = Image.merge(
        "RGB", [levels.point(np.interp(steps, stops, ramp).round().tolist()) for ramp in _RAMP.T]
    )
    opacity = levels.point(np.interp(steps, [0.2, 0.7, 1], [0, 180, 215]).round().tolist())
    shade = np.where(heat < 0, np.float32(_UNSEEN), np.float32(_SEEN))
    grey = np.asarray(ImageOps.grayscale(image)) * shade
    return Image.composite(colours, Image.fromarray(grey.astype(np.uint8)).convert("RGB"), opacity)


# A patch model's own map over an image, with its strongest spots ringed and enlarged.


_SPOTS_SHOWN = 4
_CELLS_IN_A_CROP = 6
_RING = "cyan"


def spot_picture(scan: Scan, image: Image.Image, among: slice, longest: int) -> Drawn:
    """The map of the likeliest of these outputs, on a copy of the image of at most that side.

    Below it are crops of the image's own pixels.
    """
    output = scan.task.likeliest(scan.row[:-1], among)
    spots = scan.spots(_SPOTS_SHOWN, output)
    zoom = min(1, longest / max(image.size))
    small = image.resize(np.multiply(image.size, zoom).round().clip(1).astype(int).tolist())
    (across, down), (left, top) = 1 / (zoom * scan.step), 0.5 - scan.origin / scan.step
    # Its first and last cells reach to the edges of what the model saw.
    cells = Image.fromarray(np.pad(scan.evidence[output].numpy(), 1, "edge"))
    heat = cells.transform(
        small.size,
        Image.Transform.AFFINE,
        (across, 0, left + 1, 0, down, top + 1),
        Image.Resampling.BILINEAR,
        fillcolor=-1,
    )
    side = max(1, small.width // _SPOTS_SHOWN)
    picture = Image.new("RGB", (small.width, small.height + side))
    picture.paste(overlay(small, np.asarray(heat)))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(9, side // 10))
    style: dict[str, Any] = {"fill": _RING, "font": font, "stroke_width": 1, "stroke_fill": "black"}
    # So many cells of a coarse map would be the whole image, and enlarge nothing.
    reach = max(1, min(_CELLS_IN_A_CROP * float(scan.step.max()) / 2, min(image.size) / 4))
    radius, line = max(reach * zoom / 2, side / 12), max(1, side // 80)
    for at, spot in enumerate(spots):
        x, y = spot["x"] * zoom, spot["y"] * zoom
        draw.circle((x, y), radius, outline=_RING, width=line)
        draw.text((x + radius, y), str(at + 1), **style)
    for at, spot in enumerate(spots):
        x, y = np.clip((spot["x"], spot["y"]), reach, np.subtract(image.size, reach))
        crop = image.crop((x - reach, y - reach, x + reach, y + reach))
        picture.paste(crop.resize((side, side)), (at * side, small.height))
        draw.text((at * side + 3, small.height + 2), f"{at + 1}: {spot['score']:.2f}", **style)
    return Drawn(picture, output, (spots[0]["x"], spots[0]["y"]) if spots else (0, 0))
