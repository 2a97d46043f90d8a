"""A run's patch head: primed before its starting weights are stored, and fitted directly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.features.pooling import layer_inputs
from finetune_app.features.views import Reader
from finetune_app.heads.head import HEAD
from finetune_app.heads.patch_fit import PRIMING_IMAGES, Bag, bag_of, fit_patches, prime
from finetune_app.heads.patches import PatchHead, patch_head
from finetune_app.models.backbone import Backbone
from finetune_app.models.network import Cut
from finetune_app.runtime.errors import Interrupted
from finetune_app.runtime.hardware import autocast
from finetune_app.tasks.task import Task
from finetune_app.training.validation import Evaluator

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
