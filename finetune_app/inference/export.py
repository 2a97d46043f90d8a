"""`finetune-app export`: an ONNX file that is checked against PyTorch before it is kept."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from finetune_app.models.model_folder import Classifier
from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.files import FORMAT_VERSION, replacing

_TOLERANCE = 1e-3  # of the largest score


def export_onnx(classifier: Classifier, output: Path) -> float:
    """Returns the largest difference between onnxruntime's scores and PyTorch's."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    import onnx
    import onnxruntime

    size = classifier.preprocessing.image_size
    images = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                classifier.module,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export it: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": classifier.classes,
        "preprocessing": asdict(classifier.preprocessing),
    }
    model = program.model_proto
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})

    with replacing(output) as scratch:
        scratch.write_bytes(model.SerializeToString())
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        differences = []
        for batch in (images[:1], images):  # neither is the size that was traced
            expected = classifier.module(batch).detach().numpy()
            difference = np.abs(session.run(None, {"images": batch.numpy()})[0] - expected).max()
            if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
                raise UserError(f"The ONNX model's scores are off by {difference:.3g}; not kept.")
            differences.append(float(difference))
    return max(differences)
