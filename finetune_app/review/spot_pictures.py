"""A patch model's own map over an image, with its strongest spots ringed and enlarged."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from finetune_app.inference.spots import Scan
from finetune_app.review.pictures import Drawn, overlay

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
