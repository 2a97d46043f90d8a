"""Fine-tune pretrained image classifiers by gradual unfreezing.

`set_trainable` and `load_model` are the whole public Python API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune_app.engines.trainable import set_trainable
    from finetune_app.inference.loading import load_model

__all__ = ["load_model", "set_trainable"]

_HOMES = {"load_model": "inference.loading", "set_trainable": "engines.trainable"}


def __getattr__(name: str) -> Any:
    # Both need torch, which `finetune-app --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
