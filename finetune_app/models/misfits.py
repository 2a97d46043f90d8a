"""Tell the user why stored weights do not fit a model."""

from contextlib import AbstractContextManager

import torch

from finetune_app.config import ModelConfig
from finetune_app.models.libraries.library import Blueprint
from finetune_app.models.origin import Origin
from finetune_app.models.weight_fit import Fit
from finetune_app.runtime.blame import as_user_error
from finetune_app.runtime.errors import UserError, listing


def converting(config: ModelConfig, blueprint: Blueprint) -> AbstractContextManager[None]:
    """A library's conversion can fail in any way on foreign weights."""
    problem = f"{config.weights or 'The published file'} does not fit {blueprint.architecture.name}"
    machine = OSError, MemoryError, torch.OutOfMemoryError
    return as_user_error(problem, Exception, advice=_size_advice(blueprint), unless=machine)


def _size_advice(blueprint: Blueprint) -> str:
    height, width = blueprint.own_size
    if blueprint.preprocessing.input_size == (height, width):
        return ""
    size = height if height == width else f"[{height},{width}]"
    return f"Some models take only the size that they were trained at: try data.image_size={size}."


def check_fit(fit: Fit, config: ModelConfig, blueprint: Blueprint, origin: Origin) -> list[str]:
    """Raises, or returns warnings."""
    problems = []
    if absent := fit.missing + fit.other_shape:
        problems.append(
            "These are missing or have another shape, and would start at random:"
            + listing(absent, 5)
        )
    if fit.left_over:
        problems.append(
            f"The model has no place for these weights:{listing(fit.left_over, 5)}\n"
            "If they may be dropped, name them in model.ignore_weights."
        )
    # Arguments that change a named model, such as its depth, ask for the difference. And some
    # published models leave out a part of their file by design.
    is_meant = config.args or not (origin.folder or fit.missing)
    if not problems or (is_meant and not config.weights and not fit.other_shape):
        return [f"Not all of the pretrained weights fit. {problem}" for problem in problems]
    name = blueprint.architecture.name
    if fit.other_shape and (advice := _size_advice(blueprint)):
        problems.append(advice)
    if (held := origin.architecture) not in (None, name):
        problems.append(f"The model folder holds a {held}; name it with model.name=.")
    raise UserError(f"The weights do not fit {name}. " + "\n".join(problems))
