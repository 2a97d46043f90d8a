"""`patches`: a small network scores every position of the middle stages, and the scores are pooled.

A class takes a soft maximum, so one position can decide it. A count takes a sum. Any other number
takes a blunt soft maximum, which is a mean that leans towards the higher scores.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from finetune_app.data.dataset import Dataset
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import TRAIN
from finetune_app.models.heads.head import HEAD, HeadDesign, HeadFit, design_of, head_input
from finetune_app.tasks.task import Task

_UNITS = 64

# Priming
PRIMING_IMAGES = 16
_IMAGES_FOR_ZOOM = 5
_WHITENED_ROWS = 20_000
_WHITENING_FLOOR = 0.5  # added to each variance, so that noise is not blown up
_MEASUREMENT_GAIN = 4.0  # a high gain makes the soft maximum blunt
# A position counts up to half an object, or this many times the mean where they are crowded.
_MAX_COUNT = 0.5
_MAX_DENSITIES = 8
_MAX_DEVIATIONS = 20  # from 0 to the mean of a count

# The fit
_KEPT_BYTES = 6e8  # for the positions that a fit holds
_BAG_SIZE = 64  # positions of an image in a step
_BAG_SIZE_FOR_COUNTS = 1024  # a sum of few would be mostly the noise of their sampling
_EPOCHS = 40  # in 20, the least conspicuous of several defects is often not found
_EPOCHS_FOR_COUNTS = 20  # every position teaches a sum
_MIN_STEPS = 400
_MAX_STEPS_PER_EPOCH = 80
_ROUNDS = 4  # each draws the positions anew, by the head as it then is
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.3
_NOISE = 0.6
_MAX_ERROR = 0.5  # in standard deviations: a number that is further off pulls no harder

# Seeding: the candidate directions are the rarest positions of the seed images. Each is scored by
# its response to the rarest positions of the test images.
_SEED_POSITIONS = 16
_SEED_IMAGES = 96
_TEST_POSITIONS = 96
_TEST_IMAGES = 256
_SEED_SLOPE = 3.0


class Patches(HeadDesign):
    """A `PatchHead` on every position of the middle stages."""

    earlier_stages = 4
    takes_pooled = False
    is_local = True
    # A crop or a shift would cut off the very spot that the label is about.
    augmentation: ClassVar[Mapping[str, Any]] = {
        "min_area": 1.0,
        "max_aspect": 1.0,
        "policy": "none",
    }
    about = (
        "Its head scores every position of an image. `predict(..., spots=5)` lists the "
        "strongest, and `full_resolution=True` takes a larger area at the scale of training."
    )

    def create(self, classes: int) -> nn.Module:
        return PatchHead(sum(self.widths) + sum(self.widths[:-2]), classes)

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *finer, last = [as_map(values, *images.shape[2:]) for values in tapped]
        # In the finest maps a flaw is a few positions among many, and may stand out either way.
        negated = (-feature_map for feature_map in finer[:-1])
        maps = [_max_pooled(feature_map, last.shape[2:]) for feature_map in (*negated, *finer)]
        channels_last = [feature_map.float().movedim(1, -1) for feature_map in (*maps, last)]
        return torch.cat(channels_last, 3).movedim(-1, 1)

    @classmethod
    def batch_size(cls, default: int, preprocessing: Preprocessing, ranks: int) -> int:
        """Its images may be far larger than usual, and a step holds their activations."""
        images_per_rank = max(2, preprocessing.at_once(default) // 4)
        return min(default, ranks * images_per_rank)

    def inherit(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
        name = f"{HEAD}.hidden"
        hidden = module.get_submodule(name)
        hidden.load_state_dict({key: weights[f"{name}.{key}"] for key in hidden.state_dict()})

    def prepare(self, module: nn.Module, dataset: Dataset, task: Task) -> None:
        """`prime` from a sample of the training split, and note how much its images are resized."""
        head = patch_head(module)
        assert head
        train = dataset.splits[TRAIN]
        preprocessing = dataset.preprocessing
        sample = np.random.default_rng(0).permutation(train)[:PRIMING_IMAGES]
        images = (preprocessing.centre_view(dataset.images.read(one)) for one in sample[:, None])
        prime(module, images, task, dataset.targets[train])

        sizes = [dataset.original(index).size for index in sample[:_IMAGES_FOR_ZOOM]]
        zooms = [np.divide(preprocessing.placement(*size)[0], size) for size in sizes]
        head.zoom.copy_(torch.tensor(np.median(zooms, 0)).flip(0))

    def start_fit(self, weights: Mapping[str, torch.Tensor], task: Task, images: int) -> HeadFit:
        return PatchFit(weights, task, images)


class _Hidden(nn.Linear):
    """On whitened features, in which what is rare is large."""

    def __init__(self, width: int) -> None:
        super().__init__(width, _UNITS)
        self.mean = nn.Buffer(torch.zeros(width))
        self.whitening = nn.Buffer(torch.eye(width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        weight = self.weight @ self.whitening.T
        return functional.linear(features, weight, self.bias - weight @ self.mean)


class PatchHead(nn.Module):
    """From a map of features (N, D, rows, columns) to logits. `prime` sets its buffers."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = _Hidden(width)
        self.readout = nn.Parameter(torch.randn(classes, _UNITS) / _UNITS)
        self.offset = nn.Parameter(torch.zeros(classes))
        self.log_gain = nn.Parameter(torch.zeros(classes))
        self.bias = nn.Parameter(torch.zeros(classes))
        # For a count, its logit is `zero + unit * count`. The unit of any other output is 0.
        self.unit = nn.Buffer(torch.zeros(classes))
        self.zero = nn.Buffer(torch.zeros(classes))
        self.most = nn.Buffer(torch.ones(classes))  # the highest count of one position
        self.zoom = nn.Buffer(torch.ones(2))  # from a usual training image to the input, (y, x)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.pool(self.scores(features).flatten(2))

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        """(N, C, rows, columns)."""
        with torch.autocast(features.device.type, enabled=False):
            return self.read_out(self.hidden(features.float().movedim(1, -1))).movedim(-1, 1)

    def read_out(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.gelu(hidden), self.readout, self.offset)

    def pool(self, scores: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """Of scores (N, C, P). `weights` (N, 1, P) says how many positions each stands for."""
        weights = torch.ones_like(scores[:, :1]) if weights is None else weights
        peak = (scores + weights.log()).logsumexp(2) - weights.sum(2).log()
        count = (self.counted(scores) * weights).sum(2)
        return self.logits(peak, count)

    def counted(self, scores: torch.Tensor) -> torch.Tensor:
        """Of scores (N, C, P). Without a bound, one odd position could count as dozens."""
        return self.most[:, None] * scores.sigmoid()

    def logits(self, peak: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return torch.where(
            self.unit > 0, self.zero + self.unit * count, self.bias + self.log_gain.exp() * peak
        )


def patch_head(module: nn.Module) -> PatchHead | None:
    head = getattr(module, HEAD, None)
    return head if isinstance(head, PatchHead) else None


def as_map(values: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Tokens (N, D, T) are laid out as their patches were. Class tokens come before those."""
    if values.ndim == 4:
        return values
    for patch_side in itertools.count(1):
        rows = height // patch_side
        columns = width // patch_side
        if rows * columns <= values.shape[2]:
            break
    return values[..., -rows * columns :].unflatten(2, (rows, columns))


def _max_pooled(feature_map: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    window = [math.ceil(a / b) for a, b in zip(feature_map.shape[2:], size, strict=True)]
    pooled = functional.max_pool2d(feature_map, window, ceil_mode=True)
    if pooled.shape[2:] != size:  # unpadded convolutions lose a rim
        pooled = functional.interpolate(pooled, size)
    return pooled


# Priming: set a new head's buffers from the training data.


@torch.no_grad()
def prime(
    module: nn.Module, images: Iterable[torch.Tensor], task: Task, targets: np.ndarray
) -> None:
    """Choose the pooling from `targets`, and whiten by a tile of each input (1, C, H, W).

    A head that comes from a model folder keeps what it has learned.
    """
    head = patch_head(module)
    design = design_of(module)
    if not (head and design and design.size and design.tile):
        raise TypeError("the model has no patch head")

    random = np.random.default_rng(0)
    height, width = design.tile
    rows = []
    for image in images:
        top, left = random.integers(np.subtract(design.size, design.tile) + 1)
        tile = image[..., top : top + height, left : left + width]
        rows.append(_rows(head_input(module.eval(), tile)[0]).cpu())

    positions = len(rows[0]) * math.prod(design.size) / (height * width)
    _choose_pooling(head, task, targets, positions)
    if not head.hidden.mean.any():
        sample = torch.cat(rows)
        _whiten(head, sample[random.permutation(len(sample))[:_WHITENED_ROWS]].double())


def counted(task: Task, targets: np.ndarray) -> np.ndarray:
    """Which outputs are counts: whole numbers from 0 up, and not far from it as years are."""
    values = np.nan_to_num(targets.reshape(len(targets), -1))
    is_whole = ((values >= 0) & (values % 1 == 0)).all(0)
    is_near_zero = task.shift <= _MAX_DEVIATIONS * task.scale
    return np.asarray(task.numbers & is_near_zero & is_whole)


def _choose_pooling(head: PatchHead, task: Task, targets: np.ndarray, positions: float) -> None:
    is_count = torch.from_numpy(counted(task, targets))
    std = torch.tensor(task.scale).float()
    mean = torch.tensor(task.shift).float()
    head.unit.copy_(is_count / std)
    head.zero.copy_(-mean / std)
    density = is_count * mean / positions
    head.most.copy_((_MAX_DENSITIES * density).clamp(min=_MAX_COUNT))

    is_new = head.offset == 0
    new_counts = is_count & is_new
    head.offset[new_counts] = (density / head.most)[new_counts].logit(1e-9)
    new_measurements = torch.from_numpy(task.numbers) & ~is_count & is_new
    head.log_gain[new_measurements] = math.log(_MEASUREMENT_GAIN)


def _whiten(head: PatchHead, sample: torch.Tensor) -> None:
    std = sample.std(0, correction=0)
    std += 0.1 * std.mean() + 1e-6
    variances, axes = torch.linalg.eigh((sample / std).T.cov(correction=0))
    whitening = axes * (variances + _WHITENING_FLOOR).rsqrt() @ axes.T / std[:, None]
    head.hidden.mean.copy_(sample.mean(0))
    head.hidden.whitening.copy_(whitening)


# The fit. Nearly all positions of an image say nothing, so it sees the most telling ones, and a
# weighted sample of the others in their place.


class Bag(NamedTuple):
    """Some positions of one image, whitened, and how many each stands for. The rarest lead."""

    rows: torch.Tensor
    weights: torch.Tensor

    def thinned(self, interest: torch.Tensor, count: int, random: torch.Generator) -> "Bag":
        """Half are the positions of most interest, and half are drawn from the rest."""
        if len(self.rows) <= count:
            return self
        top = interest.topk(count // 2).indices
        rest = self.weights.index_fill(0, top, 0)
        drawn = torch.multinomial(rest, count - len(top), generator=random)
        weights = torch.cat([self.weights[top], rest.sum().expand(len(drawn)) / len(drawn)])
        return Bag(self.rows[torch.cat([top, drawn])], weights)


class PatchFit:
    """The `HeadFit` of a patch head. It starts from the primed head every time."""

    def __init__(self, weights: Mapping[str, torch.Tensor], task: Task, images: int) -> None:
        self._task = task
        self._images = images
        self._bags: list[Bag] = []
        self._head = PatchHead(len(weights[f"{HEAD}.hidden.mean"]), len(task.classes))
        names = self._head.state_dict()
        self._head.load_state_dict({name: weights[f"{HEAD}.{name}"] for name in names})

    def add(self, inputs: torch.Tensor) -> None:
        self._bags.extend(bag_of(self._head, features, self._images) for features in inputs)

    def finish(self, targets: np.ndarray) -> tuple[nn.Module, dict[str, Any]]:
        steps = fit_patches(self._head, self._task, self._bags, targets)
        return self._head.requires_grad_(False), {"method": "patches", "steps": steps}


@torch.no_grad()
def bag_of(head: PatchHead, features: torch.Tensor, images: int) -> Bag:
    """For one map (D, rows, columns) of that many. Unusual positions are kept first."""
    rows = (_rows(features).cpu() - head.hidden.mean) @ head.hidden.whitening
    room = max(_BAG_SIZE, int(_KEPT_BYTES / images / rows.shape[1] / torch.float16.itemsize))
    # Padding makes the rim unusual in every image, so it counts half.
    importance = torch.full(features.shape[1:], 0.5)
    importance[1:-1, 1:-1] = 1
    rarity, order = (rows.square().sum(1) * importance.flatten()).sort(descending=True)
    whole = Bag(rows[order].clamp(-1e4, 1e4).half(), torch.ones(len(rows)))
    return whole.thinned(rarity, room, torch.Generator().manual_seed(0))


def fit_patches(
    head: PatchHead, task: Task, bags: Sequence[Bag], targets: np.ndarray, effort: float = 1.0
) -> int:
    """Trains `head`, which is on the CPU. Returns the number of steps."""
    has_counts = bool(head.unit.any())
    bag_size = _BAG_SIZE_FOR_COUNTS if has_counts else _BAG_SIZE
    batch_size = 8 if has_counts else 16
    epochs = _EPOCHS_FOR_COUNTS if has_counts else _EPOCHS
    steps = np.clip(epochs * len(bags) / batch_size, _MIN_STEPS, epochs * _MAX_STEPS_PER_EPOCH)
    steps_per_round = math.ceil(effort * steps / _ROUNDS)
    total_steps = steps_per_round * _ROUNDS
    optimizer = _optimizer(head)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps)

    # Drawing new noise would take longer than the step, so each takes another slice of this.
    random = torch.Generator().manual_seed(0)
    shape = (batch_size, min(bag_size, len(bags[0].rows)), bags[0].rows.shape[1])
    noise = _NOISE * torch.randn(2 * math.prod(shape), generator=random)
    labels = torch.from_numpy(targets)
    is_number = torch.from_numpy(task.numbers)
    ideal_logits = task.as_outputs(targets)
    is_seeded = _seed_units(head, bags, ideal_logits)

    for round_index in range(_ROUNDS):
        by_score = is_seeded or round_index > 0
        thinned = [bag.thinned(_interest(head, bag, by_score), bag_size, random) for bag in bags]
        # Noise raises a sum, so numbers end without it.
        is_last_round = round_index == _ROUNDS - 1
        strength = 0.0 if is_last_round and is_number.any() else 1.0
        for _ in range(steps_per_round):
            batch = torch.randint(len(bags), [batch_size], generator=random)
            rows = torch.stack([thinned[index].rows for index in batch.tolist()]).float()
            weights = torch.stack([thinned[index].weights for index in batch.tolist()])
            offset = int(torch.randint(rows.numel(), [], generator=random))
            rows.add_(noise[offset : offset + rows.numel()].view(shape), alpha=strength)
            logits = head.pool(_scores(head, rows), weights[:, None])
            if is_number.any():
                error = (logits.detach() - ideal_logits[batch]).nan_to_num() * is_number
                logits = logits - error + error.clamp(-_MAX_ERROR, _MAX_ERROR)
            optimizer.zero_grad()
            torch.autograd.backward(task.loss_sum(logits, labels[batch]) / batch_size)
            optimizer.step()
            scheduler.step()
    return total_steps


@torch.no_grad()
def logits_of(head: PatchHead, bags: Sequence[Bag]) -> torch.Tensor:
    logits = []
    for bag in bags:
        scores = _scores(head, bag.rows.float()[None])
        logits.append(head.pool(scores, bag.weights[None, None]))
    return torch.cat(logits)


def _optimizer(head: PatchHead) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in head.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in head.parameters() if parameter.ndim == 1]
    groups = [
        {"params": matrices, "weight_decay": _WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, _LEARNING_RATE, fused=True)


@torch.no_grad()
def _seed_units(head: PatchHead, bags: Sequence[Bag], ideal_logits: torch.Tensor) -> bool:
    """Point units at rare positions whose like in other images goes with a label, if there are any.

    From a random start, steps learn a few images by heart before they find one flaw among
    thousands of positions.
    """
    labels = (ideal_logits - ideal_logits.nanmean(0)).nan_to_num()
    order = torch.randperm(len(bags), generator=torch.Generator().manual_seed(0))
    label_rarity = functional.normalize(labels, dim=0).amax(1)[order]
    seed_images = order[label_rarity.argsort(descending=True, stable=True)[:_SEED_IMAGES]].tolist()
    test_images = list(dict.fromkeys(seed_images + order.tolist()))[:_TEST_IMAGES]

    # How strongly each test image responds to each candidate direction.
    directions = torch.stack([bags[i].rows[:_SEED_POSITIONS].float() for i in seed_images])
    directions = functional.normalize(directions, dim=2)
    responses = torch.stack(
        [(directions @ bags[i].rows[:_TEST_POSITIONS].float().T).amax(2) for i in test_images]
    )
    diagonal = torch.arange(len(seed_images))
    responses[diagonal, diagonal] = torch.nan  # every position is like itself
    responses = responses.flatten(1)
    directions = directions.flatten(0, 1)
    mean = responses.nanmean(0)
    responses = (responses - mean).nan_to_num()
    std = responses.std(0) + 1e-3
    responses = functional.normalize(responses, dim=0)

    # Matching pursuit: each unit takes the direction that best explains what is left of a label.
    chance = math.sqrt(2 * math.log(len(directions)) / len(test_images))
    residual = labels[test_images] - labels[test_images].mean(0)
    # Counts get no seed, which would blow their sum up.
    residual = functional.normalize(residual, dim=0) * (head.unit == 0)
    for unit in range(len(head.hidden.weight) // 2):
        correlations = responses.T @ residual
        best, output = divmod(int(correlations.argmax()), residual.shape[1])
        correlation = correlations[best, output]
        if not correlation > chance:
            return unit > 0
        residual[:, output] -= correlation * responses[:, best]
        head.hidden.weight[unit] = _SEED_SLOPE * directions[best] / std[best]
        head.hidden.bias[unit] = -_SEED_SLOPE * mean[best] / std[best]
        head.readout[:, unit] = 0
        head.readout[output, unit] = _SEED_SLOPE * correlation / head.log_gain[output].exp()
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
    """From a map (D, rows, columns) to a row for each position."""
    return features.flatten(1).T.float()
