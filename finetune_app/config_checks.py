"""What the schema's types cannot say: ranges, choices, and keys that depend on each other."""

import math
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from finetune_app.config import Config, flatten
from finetune_app.errors import UserError

Rule = tuple[Callable[[Any], bool], str]


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _one_of(*choices: str) -> Rule:
    return (lambda value: value in choices), f"one of {', '.join(choices)}"


def _between(low: float, high: float) -> Rule:
    return (lambda value: low <= value <= high), f"from {low} to {high}"


def _are_class_weights(value: Any) -> bool:
    return value == "balanced" or (
        isinstance(value, list) and all(_number(weight) and weight > 0 for weight in value)
    )


_POSITIVE: Rule = (lambda value: _number(value) and value > 0), "a number above 0"
_NOT_NEGATIVE: Rule = (lambda value: _number(value) and value >= 0), "a number, 0 or above"

_RULES: dict[str, Rule] = {
    "seed": _between(0, 2**32 - 1),
    "precision": _one_of("auto", "fp32", "bf16", "fp16"),
    "run.max_steps": _POSITIVE,
    "run.threads": _POSITIVE,
    "model.library": _one_of("timm", "torchvision"),
    "wrap.policy": _one_of("stages", "blocks", "size", "root"),
    "wrap.min_parameters": _POSITIVE,
    "engine.name": _one_of("auto", "fsdp1", "fsdp2", "ddp", "single"),
    "engine.sharding": _one_of("full", "grad_op", "hybrid"),
    "engine.shard_size": _POSITIVE,
    "thaw.stretch": _POSITIVE,
    "thaw.shape": _one_of("cosine", "one_cycle", "constant"),
    "thaw.shape_over": _one_of("run", "phase"),
    "thaw.warmup_steps": _NOT_NEGATIVE,
    "thaw.depth_decay": _POSITIVE,
    "thaw.monitor": _one_of("loss", "accuracy"),
    "thaw.min_delta": _NOT_NEGATIVE,
    "thaw.max_epochs": _POSITIVE,
    "thaw.phases.*steps": _POSITIVE,
    "thaw.phases.*epoch*": _POSITIVE,
    "thaw.phases.*.patience": _POSITIVE,
    "thaw.phases.*.lr*": _NOT_NEGATIVE,
    "thaw.phases.*.views": _POSITIVE,
    "optim.lr": _NOT_NEGATIVE,
    "data.source": _one_of("digits", "folder", "csv", "torchvision"),
    "data.label_case": _one_of("check", "keep", "merge"),
    "data.image_size": _between(8, 2048),
    "data.batch_size": _POSITIVE,
    "data.validation_fraction": _between(0.001, 0.9),
    "data.workers": _NOT_NEGATIVE,
    "augment.min_area": _between(0.01, 1),
    "augment.max_aspect": _between(1, 4),
    "augment.rotate": _between(0, 180),
    "augment.jitter": _between(0, 1),
    "augment.views": _POSITIVE,
    "train.accumulate": _POSITIVE,
    "train.clip_norm": _POSITIVE,
    "train.label_smoothing": _between(0, 0.99),
    "train.class_weights": (_are_class_weights, "balanced, or a list of numbers above 0"),
    "train.class_weights.*": ((lambda _: False), "left out: give a list in class order"),
    "train.mixup": _NOT_NEGATIVE,
    "train.update_batchnorm": _one_of("thawed", "new", "all"),
    "train.max_skipped": _POSITIVE,
    "train.*_every_*": _POSITIVE,
    "cache.max_gb": _NOT_NEGATIVE,
    "cache.trunk": _one_of("auto", "true", "false"),
    "cache.views": _POSITIVE,
    "checkpoint.*": _POSITIVE,
    "tracker.name": _one_of("wandb", "none"),
    "tracker.timeout": _POSITIVE,
}


def check_config(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        for pattern, (holds, wanted) in _RULES.items():
            if value is not None and fnmatchcase(key, pattern) and not holds(value):
                found = f"the text {value!r}" if isinstance(value, str) else value
                raise UserError(f"{key} must be {wanted}, not {found}.")

    data, model, thaw = config.data, config.model, config.thaw
    conflicts = {
        "Name the model with model.name=, or your own class with model._target_=.": (
            not model.name and not model._target_
        ),
        "model.weights would be ignored, because model.pretrained is false.": (
            model.weights and not model.pretrained
        ),
        "Name the folder of photos with data.root=.": data.source == "folder" and not data.root,
        "Name the label file with data.labels=.": data.source == "csv" and not data.labels,
        "Name the torchvision data set with data.name=.": (
            data.source == "torchvision" and not data.name
        ),
        "data.labels is read only with data=csv.": data.labels and data.source != "csv",
        "data.root would be ignored: add +experiment=folder or data=folder to train on it.": (
            data.root and data.source == "digits"
        ),
        "train.mixup blends pixels, so it cannot go with cache.trunk=true.": (
            config.train.mixup and config.cache.trunk == "true"
        ),
        "thaw.file needs thaw=file, so that no preset's phases apply.": thaw.file and thaw.phases,
        "The schedule is empty: set thaw.phases or thaw.file.": not thaw.file and not thaw.phases,
    }
    for message, found in conflicts.items():
        if found:
            raise UserError(message)
