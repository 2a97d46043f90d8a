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
from finetune_app.models.origin import Architecture, Origin
from finetune_app.models.weights import with_channels


class Custom(Library):
    publishes_weights = False

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        architecture = Architecture("custom", str(config._target_), config.args)
        preprocessing = Preprocessing(image_size or 224)
        return Blueprint(architecture, preprocessing, preprocessing.input_size)

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        name, target = architecture.name, import_target(architecture.name)
        takes_classes = "num_classes" in inspect.signature(target).parameters
        args = architecture.args | ({"num_classes": classes} if takes_classes else {})
        channels = args.pop(CHANNELS, 3)
        # Any other error needs its traceback, as the code is the user's.
        with as_user_error(f"Cannot build {name}", TypeError):
            model = target(**args)
        if not isinstance(model, nn.Module):
            raise UserError(f"{name} gave a {type(model).__name__}, not a torch module.")
        return with_channels(model, channels)

    def refuse_code(self, architecture: Architecture, folder: Path) -> None:
        in_a_run = RunFolder(folder.resolve().parent).config.exists()
        if needs_trust(
            architecture.name, "torch.nn.Module", [folder / ".." if in_a_run else folder]
        ):
            raise UserError(
                f"This model is built by calling {architecture.name}. If you trust the folder, "
                "pass --trust-code, trust_code=True to load_model, or distill.trust_code=true."
            )
