"""`finetune-app explain`: heat maps of where a model looked, for the cost of some 12 predictions.

At each layer that still has the image's layout, a grid cell gets the amount by which the score
would fall, to first order, if its features were the image's average ones. Only features that raise
the score count. Layers are found as they run, so this needs to know nothing about the architecture.
The sum of those maps is sharpened by the pixels' gradients, and checked by hiding its peaks.
"""

import csv
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import nn
from torch.nn import functional

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, suggestion
from finetune_app.core.files import HEAT_MAP_MARK, as_text, may_write, replacing
from finetune_app.data.images.decode import decode, upright
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.extras.review.pictures import (
    Explanation,
    over_original,
    overlay,
    shrunk,
    spot_picture,
)
from finetune_app.inference.predict import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner
from finetune_app.tasks.task import Task

Grid = tuple[int, int]  # rows and columns
Score = Callable[[torch.Tensor], torch.Tensor]  # from outputs (N, C) to what is explained (N,)

# A picture takes 40 bytes a pixel to draw.
_MAX_PICTURE_SIDE = 4096
# A confident model's gradients vanish just where it looks. Fainter copies of the image still have
# them, which is the idea of integrated gradients.
_CONTRASTS = (1.0, 0.5, 0.2)
_CONFIDENT_LOGIT = 4
_PEAKS_HIDDEN = 4
# How far around a peak the image is hidden, as a share of its side.
_HIDDEN_RADIUS = 1 / 6
# Finer maps are mostly noise.
_MAX_CELLS_A_SIDE = 16
# Class, distillation and register tokens, which come before the patches.
_MAX_EXTRA_TOKENS = 8
_MAX_PATCH_MERGES = 5


def explain_images(
    predictor: Predictor,
    inputs: Sequence[Path],
    label: str | None,
    folder: Path,
    listing: TextIO,
    full_resolution: bool = False,
) -> int:
    """Write the pictures to `folder` and a CSV row for each. Returns how many were unreadable."""
    files, _ = find_images(inputs)
    paths = list(files)  # before any picture is written, as `folder` may be among the inputs
    heat_maps = HeatMaps(predictor, label, full_resolution, folder, paths)
    writer = csv.writer(listing)
    writer.writerow(["path", "label", "heat_map", "peak_x", "peak_y"])
    unreadable = 0
    for path in paths:
        try:
            rows = heat_maps.of(read_file(path), path.stem)
        except UnreadableImage as reason:
            terminal.say(f"Cannot read {path}: {reason}", stderr=True)
            unreadable += 1
            continue
        for row in rows:
            cells = [str(path), row["label"], row["heat_map"]]
            writer.writerow([*map(as_text, cells), row["peak_x"], row["peak_y"]])
    return unreadable


class HeatMaps:
    """Draws them, and saves them in `folder` if there is one, though never over the `inputs`."""

    def __init__(
        self,
        predictor: Predictor,
        label: str | None,
        full_resolution: bool,
        folder: Path | None,
        inputs: Sequence[Path],
    ) -> None:
        self._predictor = predictor
        self._scanner = None
        if full_resolution or predictor.is_local:
            self._scanner = Scanner(predictor, full_resolution)
        self._outputs = _outputs_to_explain(predictor.task, label)
        self._folder = folder
        self._taken = {path.resolve() for path in inputs}

    def of(self, content: bytes | Image.Image, stem: str) -> list[dict[str, Any]]:
        """The fields of each of an image's heat maps. Their files' names start with `stem`."""
        return [
            {
                "label": self._predictor.task.classes[output],
                "heat_map": self._save(picture, stem),
                "peak_x": peak_x,
                "peak_y": peak_y,
                "picture": picture,
            }
            for picture, output, (peak_x, peak_y) in self._explain(content)
        ]

    def _explain(self, content: bytes | Image.Image) -> list[Explanation]:
        predictor = self._predictor
        image = upright(content, predictor.preprocessing)
        if self._scanner:
            scan = self._scanner.scan(content)
            return [spot_picture(scan, image, among, _MAX_PICTURE_SIDE) for among in self._outputs]
        pixels = torch.tensor(decode(content, predictor.preprocessing))
        return [
            heat_picture(predictor, pixels, image, among, _MAX_PICTURE_SIDE)
            for among in self._outputs
        ]

    def _save(self, picture: Image.Image, stem: str) -> str | None:
        if self._folder is None:
            return None
        target = _free_name(self._folder, stem, self._taken)
        self._taken.add(target.resolve())
        png_info = PngInfo()
        png_info.add_text("Software", HEAT_MAP_MARK)
        with replacing(target) as scratch:
            picture.save(scratch, "PNG", compress_level=1, pnginfo=png_info)
        return str(target)


def _outputs_to_explain(task: Task, label: str | None) -> list[slice]:
    """A picture is drawn for the likeliest output in each slice. A label is a class or a column."""
    if not label:
        return list(task.columns.values())
    if label in task.classes:
        index = task.classes.index(label)
        return [slice(index, index + 1)]
    if label in task.columns:
        return [task.columns[label]]
    raise UserError(f"The model has no '{label}'. {suggestion(label, task.classes)}")


def _free_name(folder: Path, stem: str, taken: set[Path]) -> Path:
    """Never that of an input, of another input's picture, or of a file that is no heat map."""
    target = folder / f"{stem}-heat.png"
    number = 1
    while target.resolve() in taken or not may_write(target, "heat map"):
        number += 1
        target = folder / f"{stem}-heat{number}.png"
    return target


def heat_picture(
    predictor: Predictor, decoded: torch.Tensor, image: Image.Image, among: slice, max_side: int
) -> Explanation:
    """The heat for the likeliest of these outputs, on a copy of the image of at most that side."""
    task = predictor.task
    module = predictor.module.requires_grad_(False)
    inputs = predictor.inputs(decoded[None])
    logits = module(inputs.clone()).float().cpu()
    output = task.likeliest(logits[0].numpy(), among)
    scale = 1.0
    if task.numbers[output]:
        # A number has no "for" and "against", so explain how it differs from a blank image's. The
        # difference is scaled to the size of a confident logit.
        blank = inputs.mean((2, 3), keepdim=True).expand_as(inputs).clone()
        difference = float((logits - module(blank).cpu())[0, output])
        scale = _CONFIDENT_LOGIT / (difference or 1.0)
    owner = next(each for each in task.outputs if output < each.span.stop)

    def score(logits: torch.Tensor) -> torch.Tensor:
        return owner.evidence(logits[:, owner.span], output - owner.span.start) * scale

    heat = _heat_map(module, inputs[0], score)

    small = shrunk(image, max_side)
    small_heat = over_original(heat, small.size, predictor.preprocessing)
    y, x = divmod(int(small_heat.argmax()), small.width)
    peak = (x * image.width // small.width, y * image.height // small.height)
    return Explanation(overlay(small, small_heat), output, peak)


def _heat_map(module: nn.Module, image: torch.Tensor, score: Score) -> torch.Tensor:
    """For one input (3, H, W), a map (H, W) from 0 to 1."""
    blank = image.mean((1, 2), keepdim=True)
    layer_heat = torch.zeros_like(image[0])
    gradient = torch.zeros_like(image)
    for contrast in _CONTRASTS:
        faint_heat, faint_gradient = relevance(module, blank + contrast * (image - blank), score)
        layer_heat += faint_heat / contrast
        gradient += faint_gradient
    # The layers know what matters, and the pixels know where in a token or a cell it lies.
    pixel_heat = (gradient * (image - blank)).relu().sum(0)
    heat = layer_heat * _smoothed(pixel_heat, (image.shape[1], image.shape[2]))
    heat = heat * _occlusion_weights(module, image, blank, heat, score)
    heat = heat.nan_to_num(nan=0, posinf=0, neginf=0)
    return heat / heat.max().clamp(min=torch.finfo().tiny)


@torch.no_grad()
def _occlusion_weights(
    module: nn.Module, image: torch.Tensor, blank: torch.Tensor, heat: torch.Tensor, score: Score
) -> torch.Tensor:
    """A weight for each pixel, from what hiding each of the hottest peaks does to the score.

    Gradients also light up what speaks for another class. Hiding that raises the score.
    """
    height, width = heat.shape
    ys = torch.linspace(0, 1, height, device=image.device)[:, None]
    xs = torch.linspace(0, 1, width, device=image.device)
    remaining = heat.clone()
    peak_masks = []
    for _ in range(_PEAKS_HIDDEN):
        row, column = divmod(int(remaining.argmax()), width)
        distance = torch.maximum((ys - ys[row]).abs(), (xs - xs[column]).abs())
        # A square that is 1 within the radius, and fades out beyond it.
        peak_masks.append((2.5 - 1.5 * distance / _HIDDEN_RADIUS).clamp(0, 1))
        remaining[distance < 1.5 * _HIDDEN_RADIUS] = 0
    masks = torch.stack(peak_masks)

    hidden = image.lerp(blank, masks[:, None])
    scores = score(module(torch.cat([image[None], hidden]))).float()
    drops = scores[0] - scores[1:]
    drops = drops / drops.abs().max().clamp(min=1)  # changes of well under one logit say little
    log_weights = 1.5 * (masks * drops[:, None, None]).sum(0) / masks.sum(0).clamp(min=1)
    return log_weights.exp()


def relevance(
    module: nn.Module, image: torch.Tensor, score: Score
) -> tuple[torch.Tensor, torch.Tensor]:
    """For one input (3, H, W): the sum of the layers' maps (H, W), and the input's gradient."""
    size = (image.shape[1], image.shape[2])
    recorder = _LayerMaps(size)
    with ExitStack() as hooks, torch.enable_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(recorder.after_convolution))
            elif type(layer).__name__.endswith(("LayerNorm", "RMSNorm", "RmsNorm")):
                hooks.enter_context(layer.register_forward_hook(recorder.after_norm))
        inputs = image[None].clone().requires_grad_()
        [gradient] = torch.autograd.grad(score(module(inputs.clone()))[0], inputs)
    if not recorder.maps:
        return image.new_ones(size), gradient[0]
    maps = [_smoothed(cells, size) for cells in recorder.maps]
    return torch.stack(maps).sum(0), gradient[0]


def _smoothed(cells: torch.Tensor, size: Grid) -> torch.Tensor:
    """A map at the input's size, in units that do not depend on its number of cells."""
    shrink = min(1, _MAX_CELLS_A_SIDE / math.sqrt(cells.numel()))
    rows = max(1, round(cells.shape[0] * shrink))
    columns = max(1, round(cells.shape[1] * shrink))
    density = functional.adaptive_avg_pool2d(cells[None, None] * cells.numel(), (rows, columns))
    return functional.interpolate(density, size, mode="bilinear")[0, 0]


class _LayerMaps:
    """Forward hooks that leave one map for each layer, once the backward pass has run."""

    def __init__(self, input_size: Grid) -> None:
        self.maps: list[torch.Tensor] = []
        # The input's grid, and then those of the convolutions, a patch embedding among them.
        self._grids = [input_size]

    def after_convolution(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) != 1:
            return
        grid = (output.shape[2], output.shape[3])
        self._grids.append(grid)
        self._record(output, grid, lambda tensor: tensor[0].flatten(1).T)

    def after_norm(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) != 1:  # windows of the image, in an order that only the model knows
            return
        if output.ndim == 3:  # (1, tokens, features)
            grid = self._grid_of_tokens(output.shape[1])
            if grid:
                patches = math.prod(grid)
                self._record(output, grid, lambda tensor: tensor[0, -patches:])
        elif output.ndim == 4:  # perhaps (1, rows, columns, features)
            grid = (output.shape[1], output.shape[2])
            if grid in self._likely_grids():
                self._record(output, grid, lambda tensor: tensor[0].flatten(0, 1))

    def _grid_of_tokens(self, tokens: int) -> Grid | None:
        for grid in self._likely_grids():
            if 0 <= tokens - math.prod(grid) <= _MAX_EXTRA_TOKENS:
                return grid
        return None

    def _likely_grids(self) -> list[Grid]:
        """Patches come from the latest convolution, and merging them halves each side."""
        return [
            (math.ceil(rows / 2**merges), math.ceil(columns / 2**merges))
            for rows, columns in reversed(self._grids)
            for merges in range(_MAX_PATCH_MERGES + 1)
        ]

    def _record(
        self, output: torch.Tensor, grid: Grid, by_cell: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """`by_cell` gives a tensor of the output's shape as (cells, features)."""
        if math.prod(grid) == 1 or not output.requires_grad:
            return
        features = by_cell(output.detach()).float()
        centred = features - features.mean(0)  # also a copy: the model may overwrite its output

        def on_gradient(gradient: torch.Tensor) -> None:
            self.maps.append((by_cell(gradient) * centred).relu().sum(1).view(grid))

        output.register_hook(on_gradient)
