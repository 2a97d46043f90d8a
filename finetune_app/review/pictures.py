"""The pictures that explain a run: thumbnails, model inputs and heat laid over a photo."""

import base64
import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from finetune_app.data.preprocessing import Preprocessing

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
