"""Fine-tune pretrained image classifiers by gradual unfreezing.

The names in `__all__` are the whole public Python API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune_app.cli.from_python import train
    from finetune_app.cli.functions import explain, export, suggest
    from finetune_app.engines.trainable import set_trainable
    from finetune_app.extras.compare.api import compare
    from finetune_app.extras.zero_shot.api import zero_shot
    from finetune_app.inference.api import embed, evaluate, load_model, predict

__all__ = [
    "compare",
    "embed",
    "evaluate",
    "explain",
    "export",
    "load_model",
    "predict",
    "set_trainable",
    "suggest",
    "train",
    "zero_shot",
]

# Imported on first use, so that `finetune-app --help` does not wait for torch.
_MODULE_OF = {
    "compare": "finetune_app.extras.compare.api",
    "embed": "finetune_app.inference.api",
    "evaluate": "finetune_app.inference.api",
    "explain": "finetune_app.cli.functions",
    "export": "finetune_app.cli.functions",
    "load_model": "finetune_app.inference.api",
    "predict": "finetune_app.inference.api",
    "set_trainable": "finetune_app.engines.trainable",
    "suggest": "finetune_app.cli.functions",
    "train": "finetune_app.cli.from_python",
    "zero_shot": "finetune_app.extras.zero_shot.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
