"""`finetune-app explain`: a picture for each image of where the model looked."""

import csv
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TextIO

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import nn
from torch.nn import functional

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, suggestion
from finetune_app.core.files import HEAT_MAP_MARK, as_text, may_write, replacing
from finetune_app.data.images.decode import UnreadableImage, decode, read_file, upright
from finetune_app.extras.review.pictures import Drawn, over_original, overlay, shrunk, spot_picture
from finetune_app.inference.predict import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner

# How much each place in an image adds to a model's score, read from its layers' gradients.
#
# At each layer that still has the image's layout, a place gets the amount by which the score would
# fall, to first order, if its features were the image's average ones. Only features that raise the
# score count. Layers are found as they run, so this needs to know nothing about the architecture.


Grid = tuple[int, int]
Score = Callable[[torch.Tensor], torch.Tensor]

# Finer maps are mostly noise.
_MOST_CELLS_A_SIDE = 16
# Class, distillation and register tokens, which come before the patches.
_MOST_EXTRA_TOKENS = 8


def relevance(
    module: nn.Module, image: torch.Tensor, score: Score
) -> tuple[torch.Tensor, torch.Tensor]:
    """For one input (3, H, W): the sum of the layers' maps (H, W), and the input's gradient."""
    size = (image.shape[1], image.shape[2])
    watcher = _Watcher(size)
    with ExitStack() as hooks, torch.enable_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(watcher.convolution))
            elif type(layer).__name__.endswith(("LayerNorm", "RMSNorm", "RmsNorm")):
                hooks.enter_context(layer.register_forward_hook(watcher.norm))
        inputs = image[None].clone().requires_grad_()
        [gradient] = torch.autograd.grad(score(module(inputs.clone()))[0], inputs)
    maps = [spread(cells, size) for cells in watcher.maps] or [image.new_ones(size)]
    return torch.stack(maps).sum(0), gradient[0]


def spread(cells: torch.Tensor, size: Grid) -> torch.Tensor:
    """A map at the input's size, in units that do not depend on its number of cells."""
    shrink = min(1, _MOST_CELLS_A_SIDE / math.sqrt(cells.numel()))
    rows, columns = (max(1, round(side * shrink)) for side in cells.shape)
    density = functional.adaptive_avg_pool2d(cells[None, None] * cells.numel(), (rows, columns))
    return functional.interpolate(density, size, mode="bilinear")[0, 0]


class _Watcher:
    """Forward hooks that leave one map for each layer, once the backward pass has run."""

    def __init__(self, size: Grid) -> None:
        self.maps: list[torch.Tensor] = []
        self._grids = [size]  # the input's, then the convolutions', a patch embedding among them

    def convolution(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) == 1:
            self._grids.append((output.shape[2], output.shape[3]))
            self._watch(output, self._grids[-1], lambda tensor: tensor[0].flatten(1).T)

    def norm(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) != 1:  # windows of the image, in an order that only the model knows
            return
        if output.ndim == 3 and (grid := self._grid_of(output.shape[1])):
            patches = math.prod(grid)
            self._watch(output, grid, lambda tensor: tensor[0, -patches:])
        elif output.ndim == 4 and (sides := (output.shape[1], output.shape[2])) in self._likely():
            self._watch(output, sides, lambda tensor: tensor[0].flatten(0, 1))

    def _grid_of(self, tokens: int) -> Grid | None:
        fitting = (g for g in self._likely() if 0 <= tokens - math.prod(g) <= _MOST_EXTRA_TOKENS)
        return next(fitting, None)

    def _likely(self) -> list[Grid]:
        """Patches come from the latest convolution, and merging them halves each side."""
        return [
            (math.ceil(rows / 2**merges), math.ceil(columns / 2**merges))
            for rows, columns in reversed(self._grids)
            for merges in range(6)
        ]

    def _watch(
        self, output: torch.Tensor, grid: Grid, by_place: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """`by_place` gives a tensor of the output's shape as (places, features)."""
        if math.prod(grid) == 1 or not output.requires_grad:
            return
        features = by_place(output.detach()).float()
        unusual = features - features.mean(0)  # also a copy: the model may overwrite its output

        def note(gradient: torch.Tensor) -> None:
            self.maps.append((by_place(gradient) * unusual).relu().sum(1).view(grid))

        output.register_hook(note)


# Where a model looks in one image, for about the cost of predicting twelve.


# A sure model's gradients vanish just where it looks. Fainter copies of the image still have them,
# which is the idea of integrated gradients.
_CONTRASTS = (1.0, 0.5, 0.2)
_PEAKS_TRIED = 4
# Of the image's side: how far around a peak the image is hidden.
_REACH = 1 / 6


def heat_picture(
    predictor: Predictor, decoded: torch.Tensor, image: Image.Image, among: slice, longest: int
) -> Drawn:
    """For the likeliest of these outputs, on a copy of the image of at most that side."""
    module, task = predictor.module.requires_grad_(False), predictor.task
    inputs = predictor.inputs(decoded[None])
    logits = module(inputs.clone()).float().cpu()
    output, scale = task.likeliest(logits[0].numpy(), among), 1.0
    if task.numbers[output]:
        # A number has no "for" and "against", so explain how it differs from a blank image's. The
        # difference is scaled to a few units, like a sure logit.
        blank = module(inputs.mean((2, 3), keepdim=True).expand_as(inputs).clone()).cpu()
        scale = 4 / (float((logits - blank)[0, output]) or 1.0)
    heat = _heat_map(module, inputs[0], lambda outputs: task.evidence(outputs, output) * scale)
    small = shrunk(image, longest)
    placed = over_original(heat, small.size, predictor.preprocessing)
    y, x = divmod(int(placed.argmax()), small.width)
    peak = x * image.width // small.width, y * image.height // small.height
    return Drawn(overlay(small, placed), output, peak)


def _heat_map(module: nn.Module, image: torch.Tensor, score: Score) -> torch.Tensor:
    """For one input (3, H, W), a map (H, W) from 0 to 1. `score` takes outputs (N, C) to (N,)."""
    blank = image.mean((1, 2), keepdim=True)
    layers, gradient = torch.zeros_like(image[0]), torch.zeros_like(image)
    for contrast in _CONTRASTS:
        by_layers, by_pixels = relevance(module, blank + contrast * (image - blank), score)
        layers += by_layers / contrast
        gradient += by_pixels
    # The layers know what matters, and the pixels know where in a token or a cell it lies.
    pixels = (gradient * (image - blank)).relu().sum(0)
    heat = layers * spread(pixels, (image.shape[1], image.shape[2]))
    heat = (heat * _evidence(module, image, blank, heat, score)).nan_to_num(0, 0, 0)
    return heat / heat.max().clamp(min=torch.finfo().tiny)


@torch.no_grad()
def _evidence(
    module: nn.Module, image: torch.Tensor, blank: torch.Tensor, heat: torch.Tensor, score: Score
) -> torch.Tensor:
    """A weight for each pixel, from what hiding each of the hottest places does to the score.

    Gradients also light up what speaks for another class. Hiding that raises the score.
    """
    rows, columns = (torch.linspace(0, 1, side, device=image.device) for side in heat.shape)
    left, reaches = heat.clone(), []
    for _ in range(_PEAKS_TRIED):
        row, column = divmod(int(left.argmax()), len(columns))
        away = torch.maximum((rows - rows[row]).abs()[:, None], (columns - columns[column]).abs())
        reaches.append((2.5 - 1.5 * away / _REACH).clamp(0, 1))
        left[away < 1.5 * _REACH] = 0
    masks = torch.stack(reaches)
    scores = score(module(torch.cat([image[None], image.lerp(blank, masks[:, None])]))).float()
    falls = scores[0] - scores[1:]
    # Changes of well under one logit say little.
    weights = falls / falls.abs().max().clamp(min=1)
    return (1.5 * (masks * weights[:, None, None]).sum(0) / masks.sum(0).clamp(min=1)).exp()


# `finetune-app explain`: a picture for each image of where the model looked.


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
