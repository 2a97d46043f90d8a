"""The data sources. Each is a module here, with a function `find` that gives a `Source`."""

from importlib import import_module

from finetune_app.core.config import Config
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.classes import for_training
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import Source

# By name, so that a source's libraries are imported only when it is used.
_SOURCES = {
    "digits": "digits",
    "folder": "files",
    "csv": "files",
    "torchvision": "torchvision",
    "huggingface": "huggingface",
}


def open_source(config: Config, world: World, kind: type[Labels] = OneClass) -> Source:
    data = config.data
    if data.source not in _SOURCES:
        raise UserError(f"data.source must be one of {', '.join(_SOURCES)}, not {data.source}.")
    source = import_module(f"{__name__}.{_SOURCES[data.source]}").find(config, world, kind)
    if not isinstance(source.labels, kind):
        raise UserError(
            f"data={data.source} gives one class for each image, which is task=single_label. For "
            "this task, name a label file with data=csv data.labels=."
        )
    return for_training(source, data)
