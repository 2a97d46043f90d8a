"""`finetune_app.compare`."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from finetune_app.core.files import require_writable
from finetune_app.extras.compare.comparison import compare_models
from finetune_app.extras.compare.output import write_page
from finetune_app.inference.api import Labelled, Model, as_labelled_path, predictor_of


def compare(
    old: Model,
    new: Model,
    data: Labelled,
    *,
    split: str | None = None,
    output: str | Path | None = None,
    batch_size: int = 32,
    **data_keys: Any,
) -> dict[str, Any]:
    """What `finetune-app compare` prints, for two model folders or results of `load_model`.

    `data` and the other keywords are as for `evaluate`. `output` names the page to write.
    """
    page = Path(output).expanduser() if output else None
    if page:
        require_writable(page, "comparison")
    old_predictor = predictor_of(old, batch_size)
    new_predictor = predictor_of(new, batch_size)
    with as_labelled_path(data, new_predictor) as (path, keys):
        comparison = compare_models(old_predictor, new_predictor, path, split, keys | data_keys)
        if page:
            write_page(comparison, _name(old), _name(new), page)
    return comparison.result


def _name(model: Model) -> str:
    return type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
