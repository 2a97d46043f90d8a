"""timm's models, by their registry name, a hub id or a local folder."""

import json
import logging
import re
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, as_user_error, suggestion
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.libraries.library import Blueprint, Library, Size, building
from finetune_app.models.mapped import Weights
from finetune_app.models.origin import (
    CARD,
    CONFIG,
    TIMM_KEYS,
    Architecture,
    Origin,
    card_licence,
    from_timm,
    model_path,
)
from finetune_app.models.weights import (
    FILE_NAMES,
    Fit,
    file_beside,
    hub_file,
    is_known,
    read_weights,
    watching_loads,
)


class _Uncopied(UserDict[str, Any]):
    """timm deep-copies its config, and would copy every tensor with it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return dict(self)


class Timm(Library):
    channels_argument = "in_chans"

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        name, published, stored_args = self._look_up(config)
        own = from_timm(published)
        preprocessing = replace(own, image_size=image_size or own.image_size)
        height, width = preprocessing.input_size
        args = {key: value for key, value in stored_args.items() if key != "num_classes"}
        if published.get("fixed_input_size") or "img_size" in args:
            args["img_size"] = height if height == width else [height, width]
        family = name.partition(".")[0]
        architecture = Architecture("timm", name, args | config.args)
        weights = f"{family}.{published.get('tag')}"
        return Blueprint(architecture, preprocessing, own.input_size, family, weights)

    def create(self, architecture: Architecture, classes: int, **source: Any) -> nn.Module:
        import timm

        args = dict(architecture.args)
        if isinstance(args.get("img_size"), list):
            args["img_size"] = tuple(args["img_size"])
        with building(architecture.name):
            return timm.create_model(architecture.name, num_classes=classes, **args, **source)

    def local_folder(self, config: ModelConfig) -> Path | None:
        name = str(config.name)
        path = model_path(name.removeprefix("local-dir:"))
        return path if name.startswith("local-dir:") or ("/" in name and path.is_dir()) else None

    def licence(self, config: ModelConfig) -> str | None:
        hub_id = _hub_id(config)
        licence: str | None = self._look_up(config)[1].get("license")
        if _registered(hub_id.removeprefix("timm/")):
            return licence
        with suppress(UserError):
            card = file_beside(hub_id, CARD, FILE_NAMES)
            # An upload's config.json may only repeat the licence of the default weights.
            if is_known(hub_id, CARD):
                return card_licence(card) or licence
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        """Empty for a format that only timm's own loader reads, from its cache."""
        from timm.models import _hub

        self.licence(config)  # the last time that the hub is asked for it
        _, published, _ = self._look_up(config)
        hub_id, file = published.get("hf_hub_id"), published.get("hf_hub_filename")
        if hub_id:
            file = file or _hub.HF_WEIGHTS_NAME
            if not (path := hub_file(hub_id, [*_hub._get_safe_alternatives(file), file])):
                raise LookupError(f"{hub_id} has no {file}.")
            if published.get("custom_load") != "hf":
                return read_weights(path)
        elif published.get("url"):
            _hub.download_cached_file(published["url"], check_hash=False)
        else:
            raise LookupError("timm has none for this model.")
        return {}

    def load(self, blueprint: Blueprint, classes: int, weights: Weights) -> tuple[nn.Module, Fit]:
        # timm keeps the old head when the class counts happen to agree; -1 never does.
        source = {"num_classes": -1} | ({"state_dict": _Uncopied(weights)} if weights else {})
        with watching_loads() as fit, _quiet():
            module = self.create(
                blueprint.architecture, classes, pretrained=True, pretrained_cfg_overlay=source
            )
        published: Any = module.pretrained_cfg
        published.pop("state_dict", None)  # or every copy of the module would copy the file
        heads = published.get("classifier") or ()
        return module, fit.beyond([heads] if isinstance(heads, str) else heads, ())

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str | None,
    ) -> dict[str, dict[str, Any]]:
        record = {key: preprocessing.to_record()[key] for key in TIMM_KEYS}
        return {CONFIG: {"label_names": classes, "pretrained_cfg": record}}

    def _look_up(self, config: ModelConfig) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The registry's name for the architecture, its `pretrained_cfg`, and stored arguments."""
        folder = self.local_folder(config)
        hub_id = _hub_id(config)
        name = hub_id.removeprefix("timm/")
        if not folder and (known := _registered(name)):
            return name, known, {}
        if not folder and "/" not in hub_id:
            import timm

            names = timm.list_models() + timm.list_pretrained()
            raise UserError(f"timm has no model '{name}'. {suggestion(name, names)}")
        stored = _stored_config(folder, hub_id)
        known = _registered(str(stored.get("architecture")))
        if not known:
            raise UserError(
                f"{config.name} is not a model that this timm knows. For a transformers model, "
                "use model=huggingface."
            )
        # These describe the architecture's default weights, and not this upload's.
        source = {"hf_hub_filename": None, "custom_load": False, "tag": None, "license": None}
        published = known | source | stored.get("pretrained_cfg", stored) | {"hf_hub_id": hub_id}
        return stored["architecture"], published, stored.get("model_args") or {}


def _hub_id(config: ModelConfig) -> str:
    return re.sub(r"^hf[-_]hub:", "", str(config.name))


def _registered(name: str) -> dict[str, Any] | None:
    import timm

    try:
        known = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        return None
    return known.to_dict() if known else None


def _stored_config(folder: Path | None, hub_id: str) -> dict[str, Any]:
    if not (path := folder / CONFIG if folder else hub_file(hub_id, [CONFIG])):
        raise UserError(f"{hub_id} is not a timm model: it has no {CONFIG}.")
    with as_user_error(f"Cannot read the {CONFIG} of {hub_id}", OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


@contextmanager
def _quiet() -> Iterator[None]:
    """timm would log the misfits that we report ourselves."""
    logger = logging.getLogger("timm.models._builder")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
