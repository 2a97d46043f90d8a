"""Tell the user why stored weights do not fit a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune_app.config import ModelConfig
from finetune_app.models.libraries.library import Blueprint
from finetune_app.models.origin import Origin
from finetune_app.models.weight_fit import Fit
from finetune_app.runtime.errors import UserError, listing


@contextmanager
def converting(config: ModelConfig, blueprint: Blueprint) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a library's conversion can fail in any way on foreign weights
        raise UserError(
            f"{config.weights or 'The published file'} does not fit {blueprint.architecture.name}: "
            f"{' '.join(str(error).split())[:300]}{_size_advice(blueprint)}"
        ) from error


def _size_advice(blueprint: Blueprint) -> str:
    height, width = blueprint.own_size
    if blueprint.preprocessing.input_size == (height, width):
        return ""
    size = height if height == width else f"[{height},{width}]"
    return (
        f"\nSome models take only the size that they were trained at: try data.image_size={size}."
    )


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
    advice = _size_advice(blueprint) if fit.other_shape else ""
    if origin.architecture not in (None, blueprint.architecture.name):
        advice += f"\nThe model folder holds a {origin.architecture}; name it with model.name=."
    name = blueprint.architecture.name
    raise UserError(f"The weights do not fit {name}. " + "\n".join(problems) + advice)
