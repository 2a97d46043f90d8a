"""Where a model looks in one image, for about the cost of predicting twelve."""

import torch
from PIL import Image
from torch import nn

from finetune_app.inference.predictor import Predictor
from finetune_app.review.pictures import Drawn, over_original, overlay, shrunk
from finetune_app.review.relevance import Score, relevance, spread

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
