"""Prepare a patch head for its data, and fit it to a frozen trunk's maps.

Nearly all positions of an image say nothing. So the fit sees the most telling ones, and a weighted
sample of the others in their place.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from finetune_app.models.heads.head import design_of, head_input
from finetune_app.models.heads.patches import PatchHead, patch_head
from finetune_app.tasks.task import Task

PRIMING_IMAGES = 16
_WHITENED_ROWS, _WHITENING_FLOOR = 20_000, 0.5
_BLUNT = 4.0  # the gain that a measurement starts with
# A position counts up to half an object, or this many times the mean where they are crowded.
_MOST_COUNTED, _MOST_DENSITIES = 0.5, 8
_MOST_SPREADS = 20  # standard deviations from 0 to the mean of a count
_KEPT_BYTES = 6e8  # for the positions that a fit holds
# Positions of an image in a step. A sum of few would be mostly the noise of their sampling.
_BAG, _BAG_FOR_COUNTS = 64, 1024
_ROUNDS, _RATE, _DECAY, _NOISE = 4, 0.01, 0.3, 0.6
# So many positions of so many images are tried as seeds, on so many positions of so many images.
_GIVEN, _GIVERS, _SEARCHED, _JUDGES = 16, 96, 96, 256
_SEED_SLOPE = 3.0
_MOST_MISS = 0.5  # in standard deviations: a number that is further off pulls no harder


def counted(task: Task, targets: np.ndarray) -> np.ndarray:
    """Which outputs are counts: whole numbers from 0 up, and not far from it as years are."""
    known = np.nan_to_num(targets.reshape(len(targets), -1))
    is_near_zero = task.shift <= _MOST_SPREADS * task.scale
    return np.asarray(task.numbers & is_near_zero & ((known >= 0) & (known % 1 == 0)).all(0))


@torch.no_grad()
def prime(
    module: nn.Module, images: Iterable[torch.Tensor], task: Task, targets: np.ndarray
) -> None:
    """Choose the pooling from `targets`, and whiten by a tile of each input (1, C, H, W).

    A head that comes from a model folder keeps what it has learned.
    """
    head, design = patch_head(module), design_of(module)
    if not (head and design and design.size and design.tile):
        raise TypeError("the model has no patch head")
    counts = torch.from_numpy(counted(task, targets))
    scale, shift = torch.tensor(task.scale).float(), torch.tensor(task.shift).float()
    head.unit.copy_(counts / scale)
    head.zero.copy_(-shift / scale)
    random, (height, width), rows = np.random.default_rng(0), design.tile, []
    for image in images:
        top, left = random.integers(np.subtract(design.size, design.tile) + 1)
        tile = image[..., top : top + height, left : left + width]
        rows.append(_rows(head_input(module.eval(), tile)[0]).cpu())
    positions = len(rows[0]) * math.prod(design.size) / (height * width)
    density = counts * shift / positions
    head.most.copy_((_MOST_DENSITIES * density).clamp(min=_MOST_COUNTED))
    is_new = head.offset == 0
    head.offset[counts & is_new] = (density / head.most)[counts & is_new].logit(1e-9)
    head.log_gain[torch.from_numpy(task.numbers) & ~counts & is_new] = math.log(_BLUNT)
    if head.hidden.mean.any():
        return

    sample = torch.cat(rows)
    sample = sample[random.permutation(len(sample))[:_WHITENED_ROWS]].double()
    spread = sample.std(0, correction=0)
    spread += 0.1 * spread.mean() + 1e-6
    variances, axes = torch.linalg.eigh((sample / spread).T.cov(correction=0))
    head.hidden.mean.copy_(sample.mean(0))
    head.hidden.whitening.copy_(
        axes * (variances + _WHITENING_FLOOR).rsqrt() @ axes.T / spread[:, None]
    )


class Bag(NamedTuple):
    """Some positions of one image, whitened, and how many each stands for. The rarest lead."""

    rows: torch.Tensor
    weights: torch.Tensor

    def thinned(self, interest: torch.Tensor, count: int, random: torch.Generator) -> "Bag":
        if len(self.rows) <= count:
            return self
        top = interest.topk(count // 2).indices
        rest = self.weights.index_fill(0, top, 0)
        drawn = torch.multinomial(rest, count - len(top), generator=random)
        weights = torch.cat([self.weights[top], rest.sum().expand(len(drawn)) / len(drawn)])
        return Bag(self.rows[torch.cat([top, drawn])], weights)


@torch.no_grad()
def bag_of(head: PatchHead, features: torch.Tensor, images: int) -> Bag:
    """For one map (D, rows, columns) of that many. Unusual positions are kept first."""
    rows = (_rows(features).cpu() - head.hidden.mean) @ head.hidden.whitening
    room = max(_BAG, int(_KEPT_BYTES / images / rows.shape[1] / torch.float16.itemsize))
    rim = functional.pad(torch.zeros(features.shape[1:])[1:-1, 1:-1], (1, 1, 1, 1), value=0.5)
    rim = rim[: features.shape[1], : features.shape[2]].flatten()
    # Padding makes the rim unusual in every image.
    rarity, order = (rows.square().sum(1) * (1 - rim)).sort(descending=True)
    whole = Bag(rows[order].clamp(-1e4, 1e4).half(), torch.ones(len(rows)))
    return whole.thinned(rarity, room, torch.Generator().manual_seed(0))


def fit_patches(
    head: PatchHead, task: Task, bags: Sequence[Bag], targets: np.ndarray, effort: float = 1.0
) -> int:
    """Trains `head`, which is on the CPU. Returns the number of steps."""
    has_counts, random = bool(head.unit.any()), torch.Generator().manual_seed(0)
    size, batch = (_BAG_FOR_COUNTS, 8) if has_counts else (_BAG, 16)
    each = math.ceil(effort * np.clip(20 * len(bags) / batch, 400, 1600) / _ROUNDS)
    matrices, others = ([p for p in head.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": _DECAY}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, _RATE, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=each * _ROUNDS)
    # Drawing new noise would take longer than the step, so each takes another slice of this.
    shape = batch, min(size, len(bags[0].rows)), bags[0].rows.shape[1]
    noise = _NOISE * torch.randn(2 * math.prod(shape), generator=random)
    labels, numbers = torch.from_numpy(targets), torch.from_numpy(task.numbers)
    wanted = task.as_outputs(targets)
    is_seeded = _seed(head, bags, wanted)

    for turn in range(_ROUNDS):
        chosen = [b.thinned(_interest(head, b, is_seeded or turn > 0), size, random) for b in bags]
        # Noise raises a sum, so numbers end without it.
        strength = float(turn < _ROUNDS - 1 or not numbers.any())
        for _ in range(each):
            at = torch.randint(len(bags), [batch], generator=random)
            rows, weights = map(torch.stack, zip(*(chosen[n] for n in at.tolist()), strict=True))
            first = int(torch.randint(rows.numel(), [], generator=random))
            rows = rows.float().add_(
                noise[first : first + rows.numel()].view(shape), alpha=strength
            )
            logits = head.pool(_scores(head, rows), weights[:, None])
            if numbers.any():
                miss = (logits.detach() - wanted[at]).nan_to_num() * numbers
                logits = logits - miss + miss.clamp(-_MOST_MISS, _MOST_MISS)
            optimizer.zero_grad()
            torch.autograd.backward(task.loss_sum(logits, labels[at]) / batch)
            optimizer.step()
            rates.step()
    return each * _ROUNDS


@torch.no_grad()
def logits_of(head: PatchHead, bags: Sequence[Bag]) -> torch.Tensor:
    scores = (_scores(head, bag.rows.float()[None]) for bag in bags)
    return torch.cat(
        [head.pool(s, b.weights[None, None]) for s, b in zip(scores, bags, strict=True)]
    )


@torch.no_grad()
def _seed(head: PatchHead, bags: Sequence[Bag], wanted: torch.Tensor) -> bool:
    """Point units at rare positions whose like in other images goes with a label, if there are any.

    From a random start, steps learn a few images by heart before they find one flaw among
    thousands of positions.
    """
    wanted = (wanted - wanted.nanmean(0)).nan_to_num()
    order = torch.randperm(len(bags), generator=torch.Generator().manual_seed(0))
    rarity = functional.normalize(wanted, dim=0).amax(1)[order]
    givers = order[rarity.argsort(descending=True, stable=True)[:_GIVERS]].tolist()
    judges = list(dict.fromkeys(givers + order.tolist()))[:_JUDGES]
    directions = torch.stack([bags[at].rows[:_GIVEN].float() for at in givers])
    directions = functional.normalize(directions, dim=2)
    responses = torch.stack(
        [(directions @ bags[at].rows[:_SEARCHED].float().T).amax(2) for at in judges]
    )
    own = torch.arange(len(givers))
    responses[own, own] = torch.nan  # every position is like itself
    responses, directions = responses.flatten(1), directions.flatten(0, 1)
    usual = responses.nanmean(0)
    responses = (responses - usual).nan_to_num()
    spread, units = responses.std(0) + 1e-3, functional.normalize(responses, dim=0)
    chance = math.sqrt(2 * math.log(len(directions)) / len(judges))

    left = wanted[judges] - wanted[judges].mean(0)
    left = functional.normalize(left, dim=0) * (head.unit == 0)  # a seed would blow a sum up
    for unit in range(len(head.hidden.weight) // 2):
        matches = units.T @ left
        best, output = divmod(int(matches.argmax()), left.shape[1])
        if not matches[best, output] > chance:
            return unit > 0
        left[:, output] -= matches[best, output] * units[:, best]
        head.hidden.weight[unit] = _SEED_SLOPE * directions[best] / spread[best]
        head.hidden.bias[unit] = -_SEED_SLOPE * usual[best] / spread[best]
        head.readout[:, unit] = 0
        head.readout[output, unit] = (
            _SEED_SLOPE * matches[best, output] / head.log_gain[output].exp()
        )
    return True


@torch.no_grad()
def _interest(head: PatchHead, bag: Bag, by_score: bool) -> torch.Tensor:
    """How unusual each position is, or its largest share in any output."""
    if not by_score:
        return -torch.arange(len(bag.rows))
    return _scores(head, bag.rows.float()[None])[0].log_softmax(1).amax(0)


def _scores(head: PatchHead, whitened: torch.Tensor) -> torch.Tensor:
    return head.read_out(functional.linear(whitened, head.hidden.weight, head.hidden.bias)).mT


def _rows(features: torch.Tensor) -> torch.Tensor:
    return features.flatten(1).T.float()
