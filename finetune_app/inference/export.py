"""`finetune-app export`: an ONNX file that is checked against PyTorch before it is kept."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.model_folder import Classifier
from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.files import FORMAT_VERSION, replacing
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Task

_TOLERANCE = 1e-3  # of the largest score
# Protocol buffers end at 2 GB. torch moves the weights out by itself from this size too.
_ONE_FILE_UP_TO = 1536 * 2**20


class _Rescaled(nn.Module):
    """The model with its calibration, or with its outputs in the labels' own units."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.scale = nn.Buffer(torch.tensor(task.scale, dtype=torch.float32))
        self.shift = nn.Buffer(torch.tensor(task.shift, dtype=torch.float32))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images) * self.scale + self.shift


def export_onnx(classifier: Classifier, output: Path) -> tuple[list[Path], float]:
    """Returns the files, and the largest difference between onnxruntime's scores and PyTorch's."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    task = stored_task(classifier.task, classifier.classes)
    model, size = _Rescaled(classifier.module, task).eval(), classifier.preprocessing.input_shape
    images = torch.randn(3, *size, generator=torch.Generator().manual_seed(0))
    program = _trace(model, images[:2], "values" if task.label_kind == "numbers" else "logits")
    metadata = _metadata(task, classifier.preprocessing)
    program.model.metadata_props.update({key: json.dumps(metadata[key]) for key in metadata})
    is_large = sum(tensor.nbytes for tensor in model.state_dict().values()) > _ONE_FILE_UP_TO

    if is_large and not output.exists() and Path(f"{output}.data").exists():
        raise UserError(f"{output}.data is in the way of the weights. Choose another --output.")

    # The model names its weights' file, so both are written under their final names.
    with replacing(output) as scratch, TemporaryDirectory("", ".partial-", output.parent) as folder:
        written = Path(folder, output.name)
        program.save(written, external_data=is_large)
        difference = _check(written, model, images)
        weights = [path for path in Path(folder).iterdir() if path != written]
        for path in weights:
            with replacing(output.with_name(path.name)) as beside:
                path.replace(beside)
        written.replace(scratch)
    return [output, *(output.with_name(path.name) for path in weights)], difference


def _trace(model: nn.Module, images: torch.Tensor, output_name: str) -> "torch.onnx.ONNXProgram":
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=[output_name],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export it: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    return program


def _metadata(task: Task, preprocessing: Preprocessing) -> dict[str, Any]:
    settings = {"image_size": preprocessing.image_size, "fit": preprocessing.fit}
    return {
        "format_version": FORMAT_VERSION,
        "classes": task.classes,
        "preprocessing": settings | preprocessing.to_record(),
        # The rest of the record is in the graph, and must not be applied again.
        "task": {
            key: part for key, part in task.to_record().items() if key in ("name", "thresholds")
        },
    }


@torch.no_grad()
def _check(path: Path, model: nn.Module, images: torch.Tensor) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    differences = []
    for batch in (images[:1], images):  # neither is the size that was traced
        expected = model(batch).numpy()
        difference = np.abs(session.run(None, {"images": batch.numpy()})[0] - expected).max()
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise UserError(f"The ONNX model's scores are off by {difference:.3g}; not kept.")
        differences.append(float(difference))
    return max(differences)
