"""Drawing: thumbnails, model inputs, heat laid over a photo, and a patch model's spots."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.inference.spots import Scan

THUMBNAIL_SIDE = 160
# Red through orange to pale yellow, so that hotter is also lighter.
_HEAT_COLOURS = np.array([[200, 20, 40], [240, 70, 20], [255, 160, 0], [255, 250, 150]])
# The brightness of the photo under the heat, inside and outside of what the model sees.
_SEEN_BRIGHTNESS = np.float32(0.7)
_UNSEEN_BRIGHTNESS = np.float32(0.25)

_SPOTS_SHOWN = 4
_CELLS_ACROSS_A_CROP = 6
_SPOT_COLOUR = "cyan"


class Explanation(NamedTuple):
    """Where a model looked in an image."""

    picture: Image.Image
    output: int  # the one that it explains
    peak: tuple[int, int]  # (x, y) in the image's own pixels


def thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> str:
    """A small JPEG in base64, so that a report needs nothing but the run folder."""
    jpeg = io.BytesIO()
    shrunk(image, side).save(jpeg, "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()


def shrunk(image: Image.Image, side: int) -> Image.Image:
    small = image.copy()
    small.thumbnail((side, side))
    return small


def as_image(inputs: torch.Tensor, preprocessing: Preprocessing) -> Image.Image:
    """One normalised input (C, H, W) as a picture. Its first three bands give the colours."""
    pixels = inputs.permute(1, 2, 0).numpy() * preprocessing.std + preprocessing.mean
    pixels = pixels.take(range(3), axis=2, mode="wrap")
    return Image.fromarray((pixels * 255).round().clip(0, 255).astype(np.uint8))


def over_original(
    heat: torch.Tensor, size: tuple[int, int], preprocessing: Preprocessing
) -> np.ndarray:
    """An input's heat in the pixels of its (width, height) image, and -1 where that was cut off."""
    left, top, right, bottom = preprocessing.seen_box(*size)
    scale_x = heat.shape[1] / (right - left)
    scale_y = heat.shape[0] / (bottom - top)
    to_input = (scale_x, 0, -left * scale_x, 0, scale_y, -top * scale_y)
    return _resampled(heat.cpu().numpy(), size, to_input)


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """The image in grey, so that all colour is heat, and dark where the model does not see it."""
    strength = np.sqrt(heat.clip(0) / max(heat.max(), 1e-12))
    levels = Image.fromarray((strength * 255).astype(np.uint8))

    def channel(strengths: Any, values: Any) -> Image.Image:
        """An 8-bit image that has these values at these strengths, and is linear between."""
        return levels.point(np.interp(np.linspace(0, 1, 256), strengths, values).round().tolist())

    colour_stops = np.linspace(0.25, 1, len(_HEAT_COLOURS))
    colours = Image.merge("RGB", [channel(colour_stops, values) for values in _HEAT_COLOURS.T])
    opacity = channel([0.2, 0.7, 1], [0, 180, 215])
    brightness = np.where(heat < 0, _UNSEEN_BRIGHTNESS, _SEEN_BRIGHTNESS)
    grey = np.asarray(ImageOps.grayscale(image)) * brightness
    background = Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    return Image.composite(colours, background, opacity)


def spot_picture(scan: Scan, image: Image.Image, among: slice, max_side: int) -> Explanation:
    """A patch model's map for the likeliest of these outputs, with its strongest spots ringed.

    Below it is a row of crops, which show those spots in the image's own pixels.
    """
    output = scan.task.likeliest(scan.row[:-1], among)
    spots = scan.spots(_SPOTS_SHOWN, output)
    zoom = min(1, max_side / max(image.size))
    small = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    crop_side = max(1, small.width // _SPOTS_SHOWN)
    picture = Image.new("RGB", (small.width, small.height + crop_side))
    picture.paste(overlay(small, _heat_of_scan(scan, output, small.size, zoom)))

    draw = ImageDraw.Draw(picture)
    text_style: dict[str, Any] = {
        "fill": _SPOT_COLOUR,
        "font": ImageFont.load_default(max(9, crop_side // 10)),
        "stroke_width": 1,
        "stroke_fill": "black",
    }
    # Half the side of a crop, in the image's pixels. It has a limit, as so many cells of a coarse
    # map would be the whole image, and enlarge nothing.
    reach = max(1, min(_CELLS_ACROSS_A_CROP * float(scan.step.max()) / 2, min(image.size) / 4))
    radius = max(reach * zoom / 2, crop_side / 12)
    for number, spot in enumerate(spots, start=1):
        x = spot["x"] * zoom
        y = spot["y"] * zoom
        draw.circle((x, y), radius, outline=_SPOT_COLOUR, width=max(1, crop_side // 80))
        draw.text((x + radius, y), str(number), **text_style)
    # After the rings, so that the crops cover any that reach below the map.
    for number, spot in enumerate(spots, start=1):
        x, y = np.clip((spot["x"], spot["y"]), reach, np.subtract(image.size, reach))
        crop = image.crop((x - reach, y - reach, x + reach, y + reach))
        left = (number - 1) * crop_side
        picture.paste(crop.resize((crop_side, crop_side)), (left, small.height))
        draw.text((left + 3, small.height + 2), f"{number}: {spot['score']:.2f}", **text_style)

    peak = (spots[0]["x"], spots[0]["y"]) if spots else (0, 0)
    return Explanation(picture, output, peak)


def _heat_of_scan(scan: Scan, output: int, size: tuple[int, int], zoom: float) -> np.ndarray:
    """One output's evidence, in the pixels of the image at this zoom."""
    # The padding lets the first and last cells reach to the edges of what the model saw.
    cells = np.pad(scan.evidence[output].numpy(), 1, "edge")
    scale_x, scale_y = 1 / (zoom * scan.step)
    left, top = 0.5 - scan.origin / scan.step
    return _resampled(cells, size, (scale_x, 0, left + 1, 0, scale_y, top + 1))


def _resampled(heat: np.ndarray, size: tuple[int, int], to_heat: tuple[float, ...]) -> np.ndarray:
    """`to_heat` is the affine map from the result's pixels to the heat's. Outside that is -1."""
    image = Image.fromarray(heat).transform(
        size, Image.Transform.AFFINE, to_heat, Image.Resampling.BILINEAR, fillcolor=-1
    )
    return np.asarray(image)
