"""Fit a linear head directly to the frozen model's features."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from finetune_app.core.errors import Interrupted, TrainingError
from finetune_app.core.hardware import autocast
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.models.backbone import Backbone
from finetune_app.models.heads.head import HEAD
from finetune_app.models.heads.patch_fit import PRIMING_IMAGES, Bag, bag_of, fit_patches, prime
from finetune_app.models.heads.patches import PatchHead, patch_head
from finetune_app.models.network import Cut, layer_inputs
from finetune_app.tasks.task import Task
from finetune_app.train.evaluator import Evaluator
from finetune_app.train.trunk_cache import PhaseInputs, Reader

# A run's patch head: primed before its starting weights are stored, and fitted directly.


_MOST_IMAGES, _SIZES_SAMPLED = 10_000, 5
_ROUNDING = 0.05  # of a logit, from a GPU's shorter products


def prime_patch_head(backbone: Backbone, dataset: Dataset, task: Task) -> None:
    if not (head := patch_head(backbone.module)):
        return
    members, preprocessing = dataset.splits[TRAIN], dataset.preprocessing
    some = np.random.default_rng(0).permutation(members)[:PRIMING_IMAGES]
    images = (preprocessing.centre_view(dataset.images.read(index)) for index in some[:, None])
    prime(backbone.module, images, task, dataset.targets[members])
    sizes = [dataset.original(index).size for index in some[:_SIZES_SAMPLED]]
    zooms = [np.divide(preprocessing.placement(*size)[0], size) for size in sizes]
    head.zoom.copy_(torch.tensor(np.median(zooms, 0)).flip(0))


def load_fitted_patches(
    evaluator: Evaluator, inputs: Sequence[tuple[str, Reader, Cut | None]]
) -> tuple[dict[str, Any], bool]:
    """Fit the head from its start to these splits, and load it into the engine.

    Returns how it was fitted, and whether the model now computes that head.
    """
    engine, dataset, world = evaluator.engine, evaluator.dataset, evaluator.world
    weights = engine.start | engine.buffers.live
    head = PatchHead(len(weights[f"{HEAD}.hidden.mean"]), len(evaluator.task.classes))
    head.load_state_dict({name: weights[f"{HEAD}.{name}"] for name in head.state_dict()})
    total = sum(len(dataset.splits[split]) for split, *_ in inputs)
    share, members, bags = min(1, _MOST_IMAGES / total), [], list[Bag]()

    for split, read, cut in inputs:
        count, step = len(dataset.splits[split]), evaluator.batch_size
        positions = np.sort(np.random.default_rng(0).permutation(count)[: round(share * count)])
        members.append(dataset.splits[split][positions])
        engine.prepare(cut, training=False)
        for first in range(0, len(positions), step):
            _, maps = _forward(evaluator, read(positions[first : first + step]))
            if world.is_main:
                bags += (bag_of(head, own, round(share * total)) for own in maps)

    def fit() -> tuple[int, PatchHead]:
        targets = dataset.targets[np.concatenate(members)]
        return fit_patches(head, evaluator.task, bags, targets), head.requires_grad_(False)

    steps, fitted = world.on_main(fit)
    shards = engine.shards.by_name
    parts = {name: shards[name].part_of(value) for name, value in fitted.named_parameters(HEAD)}
    engine.load(engine.snapshot() | parts)

    _, read, cut = inputs[0]
    engine.prepare(cut, training=False)
    logits, maps = _forward(evaluator, read(np.arange(1)))
    agrees = torch.allclose(logits.float().cpu(), fitted(maps.cpu()), _ROUNDING, _ROUNDING)
    return {"method": "patches", "steps": steps}, all(world.gather(agrees))


@torch.no_grad()
def _forward(evaluator: Evaluator, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and the head's maps.

    Every rank runs every batch, as rank 0 needs their shards where no cache has the maps.
    """
    engine, world = evaluator.engine, evaluator.world
    if world.sum(torch.tensor(world.stop_signal)):
        raise Interrupted
    precision = autocast(world.device, evaluator.training_precision)
    with layer_inputs(engine.modules[HEAD]) as maps, precision:
        return engine.model(inputs), maps[0]


# Fit a linear head directly to the frozen model's features.


MOST_ROWS = 50_000  # every rank holds their features
_ROWS_CHECKED = 8
_SOFT_LENGTH = 0.25  # of a class's weights. Thaws do about as well from 0.2 to 0.4


def linear_head(backbone: Backbone) -> Collection[str]:
    """The parameters that `head` thaws, if one linear layer or a patch head gives the logits."""
    layers = list(map(backbone.module.get_submodule, backbone.output_layers))
    is_linear = len(layers) == 1 and isinstance(layers[0], nn.Linear) and layers[0].bias is not None
    # Any other layer of one of our heads is new, and only steps could train it.
    is_linear &= not backbone.architecture.head or backbone.output_layers == (HEAD,)
    return backbone.layout.stages[-1].base if is_linear or backbone.has_patch_head else ()


class NotFinite(TrainingError):
    """All ranks raise it together."""


class FittedHead(NamedTuple):
    evidence: dict[str, Any]  # how its regularisation was chosen
    took_effect: bool  # whether the model now computes that head
    features: torch.Tensor | None = None  # that a linear one was fitted to


def fit_head(evaluator: Evaluator, inputs: PhaseInputs, layer: str) -> FittedHead:
    """Load the fitted head into the engine."""
    members, read = evaluator.dataset.splits[TRAIN], inputs.plain or inputs.training(0)
    if isinstance(evaluator.engine.modules[layer], PatchHead):
        return FittedHead(*load_fitted_patches(evaluator, [(TRAIN, read, inputs.cut)]))
    positions = rows_to_fit(len(members))
    features = evaluator.features(TRAIN, read, inputs.cut, layer, positions)
    if not features.isfinite().all():
        raise NotFinite("Fitting the head needs finite features.")
    weight, bias, evidence = load_fitted_head(evaluator, features, members[positions], layer)

    found = evaluator.logits(TRAIN, read, inputs.cut, positions[:_ROWS_CHECKED])
    expected = nn.functional.linear(features[:_ROWS_CHECKED], weight, bias)
    rounding = 0.02 * (features[:_ROWS_CHECKED].abs() @ weight.abs().T + bias.abs())  # 16 bits
    return FittedHead(evidence, bool(((found - expected).abs() <= rounding + 1e-4).all()), features)


def soften_head(engine: Engine, layer: str, classes: np.ndarray) -> None:
    """Scale the logits of the outputs that are `classes` down, which changes no answer.

    A fitted head has long weights. They magnify every change of the features, as from a step or
    from batch statistics, so a body that thaws under them loses what it knew.
    """
    weights, names = engine.snapshot(), (f"{layer}.weight", f"{layer}.bias")
    rows, shards = torch.from_numpy(classes), engine.shards.by_name
    masks = {name: rows.expand(shards[name].shape[::-1]).t() for name in names}
    masks = {name: shards[name].part_of(masks[name]).to(weights[name].device) for name in names}
    squares = engine.shards.total((weights[names[0]] * masks[names[0]]).double().square().sum())
    scale = min(1.0, _SOFT_LENGTH / max(float(squares / classes.sum()) ** 0.5, 1e-12))
    engine.load(weights | {n: (weights[n] * scale).where(masks[n], weights[n]) for n in names})


def rows_to_fit(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:MOST_ROWS])


def load_fitted_head(
    evaluator: Evaluator, features: torch.Tensor, members: np.ndarray, layer: str
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    engine, dataset = evaluator.engine, evaluator.dataset
    labels = dataset.targets[members], dataset.families[members]
    weight, bias, evidence = evaluator.world.on_main(
        lambda: evaluator.task.fit_head(features, *labels)
    )
    fitted = {f"{layer}.weight": weight, f"{layer}.bias": bias}
    shards = engine.shards.by_name
    engine.load(engine.snapshot() | {n: shards[n].part_of(value) for n, value in fitted.items()})
    return weight, bias, evidence
