"""Fit a linear head directly to the frozen model's features."""

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import nn

from finetune_app.data.samples import TRAIN
from finetune_app.features.inputs import PhaseInputs
from finetune_app.models.backbone import Backbone
from finetune_app.training.validation import Evaluator

_MOST_ROWS = 50_000  # every rank holds their features
_ROWS_CHECKED = 8


def linear_head(backbone: Backbone) -> Collection[str]:
    """The parameters that `head` thaws, if one linear layer among them gives the logits."""
    layers = list(map(backbone.module.get_submodule, backbone.output_layers))
    is_linear = len(layers) == 1 and isinstance(layers[0], nn.Linear) and layers[0].bias is not None
    return backbone.layout.stages[-1].base if is_linear else ()


def fit_head(evaluator: Evaluator, inputs: PhaseInputs, layer: str) -> tuple[dict[str, Any], bool]:
    """Load the fitted head into the engine.

    Returns how its regularisation was chosen, and whether the model now computes that head.
    """
    engine, dataset, task = evaluator.engine, evaluator.dataset, evaluator.task
    members, read = dataset.splits[TRAIN], inputs.training(0)
    positions = np.sort(np.random.default_rng(0).permutation(len(members))[:_MOST_ROWS])
    features = evaluator.features(TRAIN, read, inputs.cut, layer, positions)
    groups = dataset.families[members[positions]]
    weight, bias, evidence = evaluator.world.on_main(
        lambda: task.fit_head(features, dataset.targets[members[positions]], groups)
    )
    fitted = {f"{layer}.weight": weight, f"{layer}.bias": bias}
    shards = engine.shards.by_name
    engine.load(engine.snapshot() | {n: shards[n].part_of(value) for n, value in fitted.items()})

    found = evaluator.logits(TRAIN, read, inputs.cut, positions[:_ROWS_CHECKED])
    expected = nn.functional.linear(features[:_ROWS_CHECKED], weight, bias)
    rounding = 0.02 * (features[:_ROWS_CHECKED].abs() @ weight.abs().T + bias.abs())  # 16 bits
    return evidence, bool(((found - expected).abs() <= rounding + 1e-4).all())
