"""The data sources. Each is a module here, with a function `find` that gives a `Source`.

To add one, write its module and add a line to `_MODULES`. `digits.py` is the shortest.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.kind import Labels, for_training
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import Source

if TYPE_CHECKING:
    from finetune_app.data.sources.files import TrainedLabels

# The module for each value of `data.source`. Its libraries are imported only when it is used.
_MODULES = {
    "digits": "digits",
    "folder": "files",
    "csv": "files",
    "torchvision": "torchvision",
    "huggingface": "huggingface",
}


def open_source(
    config: Config,
    world: World,
    kind: type[Labels] = OneClass,
    trained: "TrainedLabels | None" = None,
) -> Source:
    """`trained` are the labels of a model to update."""
    data = config.data
    if data.source not in _MODULES:
        raise UserError(f"data.source must be one of {', '.join(_MODULES)}, not {data.source}.")
    _check_file_keys(data)
    module = import_module(f"{__name__}.{_MODULES[data.source]}")
    options = {"trained": trained} if data.source in ("folder", "csv") else {}
    source = module.find(config, world, kind, **options)
    if not isinstance(source.labels, kind):
        raise UserError(
            f"data={data.source} gives one class for each image, which is task=single_label. For "
            "this task, name a label file with data=csv data.labels=."
        )
    return for_training(source, data, trained.classes if trained else ())


def _check_file_keys(data: DataConfig) -> None:
    """The keys that `folder` and `csv` need, and that any other source would ignore in silence."""
    if data.source == "folder" and not data.root:
        raise UserError("Name the folder of photos with data.root=.")
    if data.source == "csv" and not data.labels:
        raise UserError("Name the label file with data.labels=.")
    for key in ("labels", "validation_labels", "test_labels"):
        if getattr(data, key) and data.source != "csv":
            raise UserError(f"data.{key} is read only with data=csv.")
    for key in ("exclude", "more_labels", "corrections", "label_pattern"):
        if getattr(data, key) and data.source not in ("folder", "csv"):
            raise UserError(f"data.{key} is for files, as with data=folder or data=csv.")
