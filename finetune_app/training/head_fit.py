"""Fit the head directly to the features of the body as it stands, and load it into the engine."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from finetune_app.core.errors import TrainingError
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.models.backbone import Backbone
from finetune_app.models.heads.head import HEAD, HeadDesign
from finetune_app.tasks.predictions import Predictions, concatenate
from finetune_app.tasks.ridge import Validation
from finetune_app.training.evaluator import Evaluator, SplitInputs, raise_if_stopped

MAX_FIT_IMAGES = 50_000  # of a split, for a linear head: every rank holds their features
_MAX_VALIDATION_IMAGES = 1000  # are enough to choose among ten penalties
_IMAGES_CHECKED = 8
_LINEAR_ROUNDING = 0.02  # of the sizes of a logit's terms, as in 16 bits
_LOGIT_ROUNDING = 0.05  # from a GPU's shorter products
_SOFT_LENGTH = 0.25  # of a class's weights. Thaws do about as well from 0.2 to 0.4


class NotFinite(TrainingError):
    """All ranks raise it together."""


class FittedHead(NamedTuple):
    evidence: dict[str, Any]  # how it was fitted
    took_effect: bool  # whether the model now computes that head
    features: Predictions | None = None  # of the first split, where the head is linear


def fittable_parameters(backbone: Backbone) -> Collection[str]:
    """The parameters that `head` thaws, or none if only steps can train them."""
    if backbone.head_has_own_fit or _has_linear_head(backbone):
        return backbone.layout.stages[-1].base
    return ()


def fit_head(
    evaluator: Evaluator,
    backbone: Backbone,
    splits: Sequence[SplitInputs],
    first_features: Predictions | None = None,
    validation: SplitInputs | None = None,
) -> FittedHead:
    """`first_features` save a pass, if an earlier fit on the same body has returned them.

    `validation` chooses the penalty of a linear head.
    """
    head = backbone.architecture.head
    if head and backbone.head_has_own_fit:
        return _use_own_fit(evaluator, head, splits)
    return _fit_linear(evaluator, backbone.probe.head[-1], splits, first_features, validation)


def sample_positions(count: int, limit: int = MAX_FIT_IMAGES) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:limit])


def soften_head(engine: Engine, layer: str, is_class: np.ndarray) -> None:
    """Scale down the logits of the outputs that are classes, which changes no answer.

    A fitted head has long weights. They magnify every change of the features, as from a step or
    from batch statistics, so a body that thaws under them loses what it knew.
    """
    weights = engine.snapshot()
    weight_name = f"{layer}.weight"
    masks = {}
    for name in (weight_name, f"{layer}.bias"):
        shard = engine.shards.by_name[name]
        whole_mask = torch.from_numpy(is_class).expand(shard.shape[::-1]).t()
        masks[name] = shard.part_of(whole_mask).to(weights[name].device)

    local_squares = (weights[weight_name] * masks[weight_name]).double().square().sum()
    length = float(engine.shards.total(local_squares) / is_class.sum()) ** 0.5
    scale = min(1.0, _SOFT_LENGTH / max(length, 1e-12))
    for name, mask in masks.items():
        weights[name] = (weights[name] * scale).where(mask, weights[name])
    engine.load(weights)


def _has_linear_head(backbone: Backbone) -> bool:
    layers = backbone.output_layers
    if len(layers) != 1:
        return False
    if backbone.architecture.head and layers != (HEAD,):
        return False  # the other layers of one of our heads are new too, and would stay random
    layer = backbone.module.get_submodule(layers[0])
    return isinstance(layer, nn.Linear) and layer.bias is not None


def _fit_linear(
    evaluator: Evaluator,
    layer: str,
    splits: Sequence[SplitInputs],
    first_features: Predictions | None,
    validation: SplitInputs | None,
) -> FittedHead:
    positions = [sample_positions(len(evaluator.dataset.splits[s.split])) for s in splits]
    if first_features is None:
        first_features = evaluator.features(splits[0], positions[0], layer)
    rows = first_features
    for inputs, chosen in zip(splits[1:], positions[1:], strict=True):
        rows = concatenate([rows, evaluator.features(inputs, chosen, layer)])
    if gone := evaluator.gone:
        rows = concatenate([rows, gone.train])
        is_refitted = gone.stored.held_out.is_refitted
        if len(splits) > 1 and is_refitted.any():  # which is a refit, on the validation split too
            rows = concatenate([rows, gone.validation.take(is_refitted)])
    if not rows.features.isfinite().all():
        raise NotFinite("Fitting the head needs finite features.")

    held_out = None
    if validation:
        count = len(evaluator.dataset.splits[validation.split])
        chosen = sample_positions(count, _MAX_VALIDATION_IMAGES)
        scored = evaluator.logits_and_features(validation, chosen, layer)
        scored = concatenate([scored, *evaluator.gone_validation()])
        held_out = Validation(scored.features, scored.targets)

    names = evaluator.names
    weight, bias, evidence = evaluator.world.on_main(
        lambda: evaluator.task.fit_head(rows.features, rows.targets, rows.groups, held_out, names)
    )
    _load_head(evaluator.engine, {f"{layer}.weight": weight, f"{layer}.bias": bias})

    features = first_features.features[:_IMAGES_CHECKED]
    actual = torch.from_numpy(evaluator.logits(splits[0], positions[0][:_IMAGES_CHECKED]).logits)
    expected = nn.functional.linear(features, weight, bias)
    tolerance = _LINEAR_ROUNDING * (features.abs() @ weight.abs().T + bias.abs()) + 1e-4
    took_effect = bool(((actual - expected).abs() <= tolerance).all())
    return FittedHead(evidence, took_effect, first_features)


def _use_own_fit(
    evaluator: Evaluator, head: HeadDesign, splits: Sequence[SplitInputs]
) -> FittedHead:
    """Rank 0 fits. Every rank runs every batch, as rank 0 needs their shards."""
    engine = evaluator.engine
    dataset = evaluator.dataset
    world = evaluator.world
    total = sum(len(dataset.splits[inputs.split]) for inputs in splits)
    share = min(1, head.max_fit_images / total)
    fit = head.start_fit(engine.start | engine.buffers.live, evaluator.task, round(share * total))

    indices = []
    for inputs in splits:
        members = dataset.splits[inputs.split]
        positions = sample_positions(len(members), round(share * len(members)))
        indices.append(members[positions])
        model = engine.frozen(inputs.cut, evaluator.training_precision)
        for start in range(0, len(positions), evaluator.batch_size):
            raise_if_stopped(world)
            batch = inputs.read(positions[start : start + evaluator.batch_size])
            _, head_inputs = model.with_inputs_of(engine.modules[HEAD], batch)
            if world.is_main:
                fit.add(head_inputs)
    targets = dataset.targets[np.concatenate(indices)]
    fitted, evidence = world.on_main(lambda: fit.finish(targets))
    _load_head(engine, dict(fitted.named_parameters(HEAD)))

    model = engine.frozen(splits[0].cut, evaluator.training_precision)
    actual, head_inputs = model.with_inputs_of(engine.modules[HEAD], splits[0].read(np.arange(1)))
    expected = fitted(head_inputs.cpu())
    agrees = torch.allclose(actual.float().cpu(), expected, _LOGIT_ROUNDING, _LOGIT_ROUNDING)
    return FittedHead(evidence, all(world.gather(agrees)))


def _load_head(engine: Engine, whole: Tensors) -> None:
    shards = {name: engine.shards.by_name[name].part_of(value) for name, value in whole.items()}
    engine.load(engine.snapshot() | shards)
