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
) -> dict[str, Any]:
    """Fit the head from its start to these splits, and load it into the engine."""
    engine, dataset, task, world = (
        *(evaluator.engine, evaluator.dataset),
        *(evaluator.task, evaluator.world),
    )
    weights = engine.start | engine.buffers.live
    head = PatchHead(len(weights[f"{HEAD}.hidden.mean"]), len(task.classes))
    head.load_state_dict({name: weights[f"{HEAD}.{name}"] for name in head.state_dict()})
    total = sum(len(dataset.splits[split]) for split, *_ in inputs)
    share, members, bags = min(1, _MOST_IMAGES / total), [], list[Bag]()

    for split, read, cut in inputs:
        count, step = len(dataset.splits[split]), evaluator.batch_size
        positions = np.sort(np.random.default_rng(0).permutation(count)[: round(share * count)])
        members.append(dataset.splits[split][positions])
        engine.prepare(cut, training=False)
        # Every rank runs every batch, as rank 0 needs their shards where no cache has the maps.
        with layer_inputs(engine.modules[HEAD]) as maps, torch.no_grad():
            for first in range(0, len(positions), step):
                if world.sum(torch.tensor(world.stop_signal)):
                    raise Interrupted
                with autocast(world.device, evaluator.training_precision):
                    engine.model(read(positions[first : first + step]))
                if world.is_main:
                    bags += (bag_of(head, own, round(share * total)) for own in maps[0])

    def fit() -> tuple[int, dict[str, torch.Tensor]]:
        steps = fit_patches(head, task, bags, dataset.targets[np.concatenate(members)])
        return steps, {name: value.detach() for name, value in head.named_parameters(HEAD)}

    steps, fitted = world.on_main(fit)
    shards = engine.shards.by_name
    engine.load(engine.snapshot() | {n: shards[n].part_of(value) for n, value in fitted.items()})
    return {"method": "patches", "steps": steps}
