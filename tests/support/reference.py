"""A plain single-process training loop, written from the docs, to hold the product against.

It shares with the product only what is not under test here: which pixels each step sees.
"""

import math

import numpy as np
import torch
from torch.nn import functional

from finetune_app.data.batches import MIXUP
from finetune_app.training.trunk_cache import ImageViews
from support.runs import prepared

STAGES = {
    "stem": ("gain", "conv."),
    "layer1": ("layer1.",),
    "layer2": ("layer2.",),
    "layer3": ("layer3.",),
    "head": ("fc.",),
}


def _chosen(words, name):
    starts = [start for word in words for start in STAGES.get(word, (word,))]
    return "all" in words or name.startswith(tuple(starts))


def _shape(name, done):
    if name == "one_cycle":
        if done < 0.3:
            return 0.04 + 0.96 * math.sin(done / 0.3 * math.pi / 2) ** 2
        done = (done - 0.3) / 0.7
    return 1.0 if name == "constant" else math.cos(done * math.pi / 2) ** 2


def _optimizer(spec, parameter):
    options = {key: value for key, value in spec.items() if key != "_target_"}
    if parameter.ndim == 1:
        options["weight_decay"] = 0
    return getattr(torch.optim, spec["_target_"].split(".")[-1])([parameter], **options)


def reference_weights(config, skipped=()):
    """The final weights of a support.nets.Net whose phases are given in steps."""
    job, backbone, _ = prepared(config)
    config = job.config
    model, thaw, train = backbone.module, config.thaw, config.train
    views = ImageViews(job.dataset, config.augment, config.seed, torch.device("cpu"))
    labels = torch.from_numpy(job.dataset.targets[job.dataset.splits["train"]])
    weights = len(labels) / (3 * labels.bincount()) if train.class_weights else None
    parameters = dict(model.named_parameters())
    total = sum(phase.steps for phase in thaw.phases)
    spec, step, live = config.optim, 0, {}

    for phase in thaw.phases:
        if phase.optim and phase.optim != spec:
            spec = phase.optim
            live = {n: (_optimizer(spec, parameters[n]), *rest) for n, (_, *rest) in live.items()}
        for name, parameter in parameters.items():
            if _chosen(phase.freeze, name):
                live.pop(name, None)
            elif _chosen(phase.thaw, name) and name not in live:
                live[name] = _optimizer(spec, parameter), step, phase.lr
            parameter.requires_grad_(name in live)
        if phase.lr is not None and all(since < step for _, since, _ in live.values()):
            named = [name for name in live if _chosen(phase.thaw, name)]
            live |= {name: (*live[name][:2], phase.lr) for name in named or live}
        model.train()
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train(f"{name}.weight" in live)

        for within in range(phase.steps):
            positions = job.sampler.batch(step)
            view = step // job.sampler.steps_per_epoch % (config.augment.views or total)
            images = views.reader("train", view)(positions)
            share, targets = 1.0, labels[positions]
            if train.mixup:
                random = np.random.default_rng([config.seed, MIXUP, step])
                share = random.beta(train.mixup, train.mixup)
            step += 1
            if step in skipped:
                continue
            logits = model((share * images + (1 - share) * images.roll(1, 0)).contiguous())
            first, second = (
                functional.cross_entropy(logits, t, weights, label_smoothing=train.label_smoothing)
                for t in (targets, targets.roll(1))
            )
            model.zero_grad()
            (share * first + (1 - share) * second).backward()
            if train.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm)
            done = (step - 1) / total if thaw.shape_over == "run" else within / phase.steps
            for name, (optimizer, since, lr) in live.items():
                height = next(i for i, stage in enumerate(STAGES) if _chosen([stage], name))
                optimizer.param_groups[0]["lr"] = (
                    (spec["lr"] if lr is None else lr)
                    * phase.lr_scale
                    * thaw.depth_decay ** (1 - height / 4)
                    * min(1, (step - since) / max(1, thaw.warmup_steps))
                    * _shape(thaw.shape, done)
                )
                optimizer.step()
    return {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
