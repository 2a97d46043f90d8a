"""The data sources. Each is a function from the config to a `Found`, named in `_SOURCES`."""

import pkgutil

from finetune_app.config import Config
from finetune_app.data.classes import settle
from finetune_app.data.samples import ONE, Source
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World

# By name, so that a source's libraries are imported only when it is used.
_SOURCES = {
    "digits": "digits:find",
    "folder": "files:find_in_folders",
    "csv": "files:find_in_label_files",
    "torchvision": "torchvision:find",
    "huggingface": "huggingface:find",
}


def open_source(config: Config, world: World, label_kind: str = ONE) -> Source:
    data = config.data
    if data.source not in _SOURCES:
        raise UserError(f"data.source must be one of {', '.join(_SOURCES)}, not {data.source}.")
    found = pkgutil.resolve_name(f"{__name__}.{_SOURCES[data.source]}")(config, world, label_kind)
    if label_kind != ONE and found.listing.targets.ndim == 1:
        raise UserError(
            f"data={data.source} gives one class for each image, which is task=single_label. For "
            "this task, name a label file with data=csv data.labels=."
        )
    return settle(found, label_kind, data)
