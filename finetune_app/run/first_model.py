"""The model that the search puts on disk, so that a run has one from its first seconds."""

import shutil

from finetune_app.auto.candidate import FirstModel
from finetune_app.core import terminal
from finetune_app.core.config import Config
from finetune_app.core.files import read_record, write_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.sources.label_file import images_root
from finetune_app.models.model_folder import write_model
from finetune_app.models.origin import CONFIG
from finetune_app.run.parents import seen_by_parents

_MARK, _SCRATCH = "is_first_model", ".first_model"


def write_first_model(folder: RunFolder, request: Config, model: FirstModel) -> None:
    backbone, task, scratch = model.backbone, model.task, folder.path / _SCRATCH
    weights, record = task.export(model.weights, backbone.output_layers)
    seen = {**(model.seen | seen_by_parents(request)).to_arrays(), "root": request.data.root or "."}
    seen["absolute_root"] = images_root(request.data)
    drop_first_model(folder)
    write_model(
        scratch, weights, backbone.architecture, backbone.preprocessing, task.classes, record, seen
    )
    write_record(scratch / CONFIG, read_record(scratch / CONFIG) | {_MARK: True})
    scratch.rename(folder.model)  # so that a kill never leaves one without its mark
    terminal.say(
        f"A first model, from {len(model.seen):,} images, is in {folder.model}. "
        "Better ones will replace it."
    )


def has_first_model(folder: RunFolder) -> bool:
    config = folder.model / CONFIG
    return config.exists() and _MARK in read_record(config)


def drop_first_model(folder: RunFolder) -> None:
    """The next may be of another library, so none of its files may stay."""
    shutil.rmtree(scratch := folder.path / _SCRATCH, ignore_errors=True)
    if has_first_model(folder):
        shutil.rmtree(folder.model.rename(scratch))
