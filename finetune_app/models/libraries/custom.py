"""The user's own class or function, named by `model._target_`."""

import inspect
from pathlib import Path

from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.imports import import_target, needs_trust
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.libraries.library import CHANNELS, Blueprint, Library, Size
from finetune_app.models.matching import set_input_channels
from finetune_app.models.origin import Architecture, Origin


class Custom(Library):
    publishes_weights = False

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        architecture = Architecture("custom", str(config._target_), config.args)
        preprocessing = Preprocessing(image_size or 224)
        return Blueprint(architecture, preprocessing, pretrained_size=preprocessing.input_size)

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        constructor = import_target(architecture.name)
        args = dict(architecture.args)
        channels = args.pop(CHANNELS, 3)
        if "num_classes" in inspect.signature(constructor).parameters:
            args["num_classes"] = classes
        # Any other error needs its traceback, as the code is the user's.
        with as_user_error(f"Cannot build {architecture.name}", TypeError):
            model = constructor(**args)
        if not isinstance(model, nn.Module):
            raise UserError(
                f"{architecture.name} gave a {type(model).__name__}, not a torch module."
            )
        set_input_channels(model, channels)
        return model

    def refuse_code(self, architecture: Architecture, folder: Path) -> None:
        # If the model came with its run folder, all of that is the stranger's.
        is_in_a_run = RunFolder(folder.resolve().parent).config.exists()
        untrusted = folder / ".." if is_in_a_run else folder
        if needs_trust(architecture.name, "torch.nn.Module", [untrusted]):
            raise UserError(
                f"This model is built by calling {architecture.name}. If you trust the folder, "
                "pass --trust-code, trust_code=True to load_model, or distill.trust_code=true."
            )
