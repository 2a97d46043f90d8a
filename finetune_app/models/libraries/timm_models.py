"""timm's models, by their registry name, a hub id or a local folder."""

import json
import logging
import re
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, as_user_error, suggestion
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.libraries.library import Blueprint, Library, Size, building
from finetune_app.models.mapped import Weights
from finetune_app.models.matching import Mismatch, recording_mismatch
from finetune_app.models.origin import (
    CARD,
    CONFIG,
    TIMM_KEYS,
    Architecture,
    Origin,
    card_licence,
    model_path,
    timm_preprocessing,
)
from finetune_app.models.weights import cache_knows, hub_file, optional_hub_file, read_weights

# In the registry, these describe an architecture's default weights, and not someone's upload.
_NOT_INHERITED = {"hf_hub_filename": None, "custom_load": False, "tag": None, "license": None}


class _Entry(NamedTuple):
    """What timm's registry, or an upload's config.json, says about a model."""

    name: str  # in the registry
    pretrained_cfg: dict[str, Any]
    args: dict[str, Any]


class Timm(Library):
    channels_argument = "in_chans"

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        entry = self._look_up(config)
        pretrained = timm_preprocessing(entry.pretrained_cfg)
        preprocessing = replace(pretrained, image_size=image_size or pretrained.image_size)
        args = {key: value for key, value in entry.args.items() if key != "num_classes"}
        if entry.pretrained_cfg.get("fixed_input_size") or "img_size" in args:
            height, width = preprocessing.input_size
            args["img_size"] = height if height == width else [height, width]
        family = entry.name.partition(".")[0]
        return Blueprint(
            Architecture("timm", entry.name, args | config.args),
            preprocessing,
            pretrained_size=pretrained.input_size,
            family=family,
            weights_name=f"{family}.{entry.pretrained_cfg.get('tag')}",
        )

    def create(self, architecture: Architecture, classes: int, **load_options: Any) -> nn.Module:
        import timm

        args = dict(architecture.args)
        if isinstance(args.get("img_size"), list):
            args["img_size"] = tuple(args["img_size"])
        with building(architecture.name):
            return timm.create_model(architecture.name, num_classes=classes, **args, **load_options)

    def local_folder(self, config: ModelConfig) -> Path | None:
        name = str(config.name)
        path = model_path(name.removeprefix("local-dir:"))
        if name.startswith("local-dir:") or ("/" in name and path.is_dir()):
            return path
        return None

    def licence(self, config: ModelConfig) -> str | None:
        hub_id = _hub_id(config)
        licence = self._look_up(config).pretrained_cfg.get("license")
        if _registered_cfg(hub_id.removeprefix("timm/")):
            return licence
        with suppress(UserError):
            card = optional_hub_file(hub_id, CARD)
            # An upload's config.json may only repeat the licence of the default weights. So it
            # counts only where the card is known to say nothing.
            if cache_knows(hub_id, CARD):
                return card_licence(card) or licence
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        """Empty for a format that only timm's own loader reads, from its cache."""
        from timm.models import _hub

        self.licence(config)  # caches the card, which is not asked for once the weights are here
        pretrained_cfg = self._look_up(config).pretrained_cfg
        hub_id = pretrained_cfg.get("hf_hub_id")
        if hub_id:
            name = pretrained_cfg.get("hf_hub_filename") or _hub.HF_WEIGHTS_NAME
            file = hub_file(hub_id, [*_hub._get_safe_alternatives(name), name])
            if file is None:
                raise LookupError(f"{hub_id} has no {name}.")
            if pretrained_cfg.get("custom_load") != "hf":
                return read_weights(file)
        elif pretrained_cfg.get("url"):
            _hub.download_cached_file(pretrained_cfg["url"], check_hash=False)
        else:
            raise LookupError("timm has none for this model.")
        return {}

    def load(
        self, blueprint: Blueprint, classes: int, weights: Weights
    ) -> tuple[nn.Module, Mismatch]:
        # timm keeps the old head when the class counts happen to agree; -1 never does.
        overlay: dict[str, Any] = {"num_classes": -1}
        if weights:
            overlay["state_dict"] = _ShallowDict(weights)
        with recording_mismatch() as mismatch, _quiet():
            module = self.create(
                blueprint.architecture, classes, pretrained=True, pretrained_cfg_overlay=overlay
            )
        pretrained_cfg: Any = module.pretrained_cfg
        pretrained_cfg.pop("state_dict", None)  # or every copy of the module would copy the file
        classifiers = pretrained_cfg.get("classifier") or []
        if isinstance(classifiers, str):
            classifiers = [classifiers]
        return module, mismatch.excluding(classifiers)

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str,
    ) -> dict[str, dict[str, Any]]:
        record = preprocessing.to_record()
        pretrained_cfg = {key: record[key] for key in TIMM_KEYS}
        return {CONFIG: {"label_names": classes, "pretrained_cfg": pretrained_cfg}}

    def _look_up(self, config: ModelConfig) -> _Entry:
        folder = self.local_folder(config)
        hub_id = _hub_id(config)
        if not folder:
            name = hub_id.removeprefix("timm/")
            if registered := _registered_cfg(name):
                return _Entry(name, registered, args={})
            if "/" not in hub_id:
                import timm

                names = timm.list_models() + timm.list_pretrained()
                raise UserError(f"timm has no model '{name}'. {suggestion(name, names)}")

        stored = _read_config(folder, hub_id)
        registered = _registered_cfg(str(stored.get("architecture")))
        if not registered:
            raise UserError(
                f"{config.name} is not a model that this timm knows. For a transformers model, "
                "use model=huggingface."
            )
        uploaded = stored.get("pretrained_cfg", stored)  # older uploads do not nest it
        pretrained_cfg = registered | _NOT_INHERITED | uploaded | {"hf_hub_id": hub_id}
        return _Entry(stored["architecture"], pretrained_cfg, stored.get("model_args") or {})


class _ShallowDict(UserDict[str, Any]):
    """timm deep-copies its config, and would copy every tensor with it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return dict(self)


def _hub_id(config: ModelConfig) -> str:
    return re.sub(r"^hf[-_]hub:", "", str(config.name))


def _registered_cfg(name: str) -> dict[str, Any] | None:
    import timm

    try:
        pretrained_cfg = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        return None
    return pretrained_cfg.to_dict() if pretrained_cfg else None


def _read_config(folder: Path | None, hub_id: str) -> dict[str, Any]:
    file = folder / CONFIG if folder else hub_file(hub_id, [CONFIG])
    if file is None:
        raise UserError(f"{hub_id} is not a timm model: it has no {CONFIG}.")
    with as_user_error(f"Cannot read the {CONFIG} of {hub_id}", OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))


@contextmanager
def _quiet() -> Iterator[None]:
    """timm would log the mismatches that we report ourselves."""
    logger = logging.getLogger("timm.models._builder")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
