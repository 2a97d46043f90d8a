"""Fine-tune pretrained image classifiers by gradual unfreezing.

The names in `__all__` are the whole public Python API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune_app.cli.from_python import train
    from finetune_app.engines.trainable import set_trainable
    from finetune_app.inference.api import embed, evaluate, load_model, predict

__all__ = ["embed", "evaluate", "load_model", "predict", "set_trainable", "train"]

_HOMES = dict.fromkeys(__all__, "inference.api") | {
    "set_trainable": "engines.trainable",
    "train": "cli.from_python",
}


def __getattr__(name: str) -> Any:
    # All need torch, which `finetune-app --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
