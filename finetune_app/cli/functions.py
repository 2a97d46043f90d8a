"""`finetune_app.explain`, `export` and `suggest`: those commands, as functions."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from finetune_app.cli.compose import backbone_config
from finetune_app.core import terminal
from finetune_app.core.errors import UserError
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.extras.review.heat import HeatMaps
from finetune_app.extras.suggest import command as suggesting
from finetune_app.extras.suggest.sheet import check_request
from finetune_app.inference import api
from finetune_app.inference.export_options import check_export_options
from finetune_app.inference.predictor import Predictor


def explain(
    model: api.Model,
    images: api.Pictures,
    output: str | os.PathLike[str] | None = None,
    *,
    label: str | None = None,
    full_resolution: bool = False,
    root: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Heat maps of where the model looked, for `label` or else for its likeliest answer.

    Each has `path`, `label`, `peak_x`, `peak_y` and the Pillow image `picture`. With a folder in
    `output`, the pictures are saved there too, and `heat_map` names each file.
    """
    predictor = api.predictor_of(model)
    inputs = list(api.paths_or_contents(images, root, predictor))
    folder = Path(output).expanduser() if output else None
    files = [image for image in inputs if isinstance(image, Path)]
    heat_maps = HeatMaps(predictor, label, full_resolution, folder, files)
    rows = []
    for number, image in enumerate(inputs):
        path = image if isinstance(image, Path) else None
        try:
            maps = heat_maps.of(api.content_of(image), path.stem if path else str(number))
        except UnreadableImage as reason:
            raise UserError(f"Cannot read {api.describe(image)}: {reason}") from None
        rows += [{"path": path and str(path), **fields} for fields in maps]
    return rows


def export(
    model: api.Model,
    output: str | os.PathLike[str] = "model.onnx",
    *,
    end_to_end: bool = False,
    int8: bool = False,
    check: api.Labelled | None = None,
    split: str | None = None,
    **data: Any,
) -> Path:
    """Write an ONNX file, print its size, speed and agreement with `predict`, and return its path.

    `end_to_end` takes raw pixels and gives probabilities. `check` has labelled images to measure
    the file on, which `int8` needs. It and the other keywords are as for `evaluate`.
    """
    file = Path(output).expanduser()
    check_export_options(file, needs_check=bool(int8 or split or data), has_check=check is not None)
    from finetune_app.inference.export import export_onnx  # its libraries are an extra

    predictor = api.predictor_of(api.copy_on_cpu(model))  # tracing changes a module
    with ExitStack() as scratch:
        labelled = None
        if check is not None:
            path, keys = scratch.enter_context(api.as_labelled_path(check, predictor))
            labelled = (path, split, keys | data)
        terminal.say(export_onnx(predictor, file, end_to_end, int8, labelled))
    return file


def suggest(
    model: api.Model,
    images: api.Pictures,
    output: str | os.PathLike[str] = "next.csv",
    *,
    count: int | None = None,
    labelled: str | Path | Iterable[str | Path] = (),
    root: str | Path | None = None,
    batch_size: int = 32,
) -> pd.DataFrame:
    """Choose the images that are most worth a label. Writes a CSV and a page to label in.

    Returns that CSV as a DataFrame. The images must be files. With no labels yet, `model` is a
    backbone's name, such as resnet18. `labelled` has folders or label files whose images have
    labels already.
    """
    table = Path(output).expanduser()
    check_request(table, count)
    config = None if isinstance(model, nn.Module) else backbone_config(Path(model).expanduser())
    if config:
        inputs = _files(images, root, None)
        predictor = suggesting.untrained(config, inputs, batch_size, "auto")
        folder = None
    else:
        module = api.loaded(model)
        predictor = api.predictor_of(module, batch_size)
        inputs = _files(images, root, predictor)
        folder = api.folder_of(module)
    suggesting.suggest(predictor, folder, inputs, _files(labelled, None, None), count, table)
    options = {"encoding": "utf-8-sig", "encoding_errors": "surrogateescape"}
    return pd.read_csv(table, dtype=object, keep_default_na=False, **options)


def _files(images: Any, root: str | Path | None, predictor: Predictor | None) -> list[Path]:
    """Files and folders, which a CSV can name."""
    if isinstance(images, str | os.PathLike):
        return [Path(root or "", images).expanduser()]
    items = list(api.single_images(images, root, predictor))
    if not all(isinstance(item, Path) for item in items):
        raise UserError("suggest writes a list of files, so save the images and pass their paths.")
    return items
