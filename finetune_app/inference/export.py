"""`finetune-app export`: an ONNX file that is checked against PyTorch before it is kept."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from rich.filesize import decimal
from torch import nn

from finetune_app.core.errors import UserError, first_line
from finetune_app.core.files import FORMAT_VERSION, replacing
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.inference.export_check import Check, Labelled, open_session, quantise
from finetune_app.inference.predictor import Predictor
from finetune_app.models.heads.head import allow_tracing
from finetune_app.models.network import head_inputs
from finetune_app.models.novelty import Observed, pixel_statistics
from finetune_app.tasks.task import Task

# The decoder's resizing, cropping, padding and normalisation, as ONNX nodes.


# Pillow's filters, or the nearest that ONNX has.
_LINEAR = 'mode="linear", antialias=1, exclude_outside=1'
_CUBIC = 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5'
_NEAREST = 'mode="nearest", nearest_mode="round_prefer_ceil"'
_FILTERS = {"bicubic": _CUBIC, "lanczos": _CUBIC, "nearest": _NEAREST}

# As in `Preprocessing.placement`: from the image's `size` to the size that it is `scaled` to.
_SQUASH = "scaled = Identity(target)"
_SHORT_SIDE = """
    short = ReduceMin(size)
    product = Mul(target, size)
    exact = Div(product, short)
    scaled = Floor(exact)
"""
_RATIO = """
    ratios = Div(size, target)
    ratio = Reduce{}(ratios)
    exact = Div(size, ratio)
    rounded = Round(exact)
    scaled = Max(rounded, one)
"""
# Negative pads crop. They cover all axes, as onnxruntime misplaces named ones in an int8 model.
_GRAPH = """
fit (uint8[height, width, 3] image) => (float[1, 3, ?, ?] images) {{
    shape = Shape<end=2>(image)
    size = Cast<to=11>(shape)
    {scaling}
    sizes = Cast<to=7>(scaled)
    planes = Transpose<perm=[2, 0, 1]>(image)
    batch = Unsqueeze(planes, first)
    all_sizes = Concat<axis=0>(leading, sizes)
    resized = Resize<{filter}>(batch, , , all_sizes)

    missing = Sub(wanted, scaled)
    half = Div(missing, two)
    padded_by = Floor(half)
    cropped_by = Round(half)
    is_short = Less(scaled, wanted)
    before = Where(is_short, padded_by, cropped_by)
    after = Sub(missing, before)
    margins = Concat<axis=0>(none, before, none, after)
    pads = Cast<to=7>(margins)
    floats = Cast<to=1>(resized)
    above_fill = Sub(floats, fill)
    fitted = Pad(above_fill, pads)
    centred = Sub(fitted, mean_above_fill)
    images = Div(centred, std)
}}
"""


def take_raw_pixels(graph: onnx.GraphProto, preprocessing: Preprocessing) -> None:
    """Make a graph for one normalised image take a uint8 `image` (height, width, 3) instead."""
    mode, wanted = preprocessing.crop_mode, np.array(preprocessing.input_size, float)
    target = np.floor(wanted / preprocessing.crop_pct)
    scaling = _SQUASH if mode == "squash" else _RATIO.format("Max" if mode == "border" else "Min")
    if mode == "center" and target[0] == target[1]:
        scaling = _SHORT_SIDE
    resample = _FILTERS.get(preprocessing.interpolation, _LINEAR)
    front = onnx.parser.parse_graph(_GRAPH.format(scaling=scaling, filter=resample))

    mean, std = (255 * np.reshape(v, (-1, 1, 1)) for v in (preprocessing.mean, preprocessing.std))
    fill = mean.round() * (mode == "border")
    levels = {"fill": fill, "mean_above_fill": mean - fill, "std": std}
    constants = {"target": target, "wanted": wanted, "one": 1.0, "two": 2.0}
    constants |= {"first": [0], "leading": [1, 3], "none": [0.0, 0.0]}
    constants |= {name: level.astype(np.float32) for name, level in levels.items()}
    for name in sorted({name for node in front.node for name in node.input} & set(constants)):
        front.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[name]), name))

    front = onnx.compose.add_prefix_graph(front, "fit/", rename_inputs=False, rename_outputs=False)
    for place, node in enumerate(front.node):
        graph.node.insert(place, node)
    graph.initializer.extend(front.initializer)
    graph.value_info.append(graph.input.pop())
    graph.input.extend(front.input)


# `finetune-app export`: an ONNX file that is checked against PyTorch before it is kept.


_TOLERANCE = 1e-3  # of the largest score
# Protocol buffers end at 2 GB. torch moves the weights out by itself from this size too.
_ONE_FILE_UP_TO = 1536 * 2**20

_USAGE = """\
import json, numpy, onnxruntime
session = onnxruntime.InferenceSession({file!r})
images = numpy.zeros({shape}, "float32")  # yours, as the metadata's `preprocessing` says
[{outputs}] = session.run(None, {{"images": images}})
print(json.loads(session.get_modelmeta().custom_metadata_map["classes"]), {outputs})"""
_USAGE_END_TO_END = """\
import json, numpy, onnxruntime, PIL.Image, PIL.ImageOps
session = onnxruntime.InferenceSession({file!r})
image = PIL.ImageOps.exif_transpose(PIL.Image.open("photo.jpg")).convert("RGB")
[{outputs}] = session.run(None, {{"image": numpy.asarray(image)}})
print(json.loads(session.get_modelmeta().custom_metadata_map["classes"]), {outputs})"""
# Pillow's `convert` would clip such images to white.
_USAGE_END_TO_END_DEEP = """\
import json, numpy, onnxruntime
session = onnxruntime.InferenceSession({file!r})
image = numpy.zeros((480, 640, 3), "uint8")  # yours, scaled to 8 bits by value_range={value_range}
[{outputs}] = session.run(None, {{"image": image}})
print(json.loads(session.get_modelmeta().custom_metadata_map["classes"]), {outputs})"""


class _Rescaled(nn.Module):
    """The model with its calibration, or with its outputs in the labels' own units."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model = predictor.module
        self.scale = nn.Buffer(torch.tensor(predictor.task.scale, dtype=torch.float32))
        self.shift = nn.Buffer(torch.tensor(predictor.task.shift, dtype=torch.float32))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.model(images) * self.scale + self.shift,)


class _EndToEnd(_Rescaled):
    """For one image, also its probabilities or values, and its novelty."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self.activation, self.novelty = predictor.task.activate, predictor.novelty

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.novelty:
            pixels = pixel_statistics(images)
            with head_inputs(self.model.get_submodule(self.novelty.layer)) as taken:
                logits = self.model(images)
                novelty = self.novelty(Observed(logits, taken().reshape(1, -1), pixels))
        else:
            logits, novelty = self.model(images), torch.full([1], torch.nan)
        rescaled = logits * self.scale + self.shift
        return rescaled, self.activation(rescaled)[0], novelty[0]


def export_onnx(
    predictor: Predictor, output: Path, end_to_end: bool, int8: bool, labelled: Labelled | None
) -> str:
    """Returns its report."""
    task, preprocessing = predictor.task, predictor.preprocessing
    shape = 1, *preprocessing.input_shape
    is_large = sum(t.nbytes for t in predictor.module.state_dict().values()) > _ONE_FILE_UP_TO
    if is_large and not output.exists() and Path(f"{output}.data").exists():
        raise UserError(f"{output}.data is in the way of the weights. Choose another --output.")
    if is_large and int8:
        raise UserError("--int8 takes models of up to 1.5 GB.")
    if end_to_end and preprocessing.bands:
        raise UserError("--end-to-end takes RGB pictures, and this model takes bands (data.bands).")
    if labelled:
        check = Check.on_photos(predictor, labelled, end_to_end)
    else:
        check = Check.on_generated(predictor, end_to_end)

    name = "values" if task.numbers.any() else "probabilities" if end_to_end else "logits"
    allow_tracing(predictor.module)
    model = (_EndToEnd if end_to_end else _Rescaled)(predictor).eval()
    images = torch.randn(3, *shape[1:], generator=torch.Generator().manual_seed(0))
    if end_to_end:
        program, batches = _trace(model, images[:1], ["rescaled", name, "novelty"]), [images[2:]]
    else:  # neither batch has the size that is traced
        program, batches = _trace(model, images[:2], [name]), [images[:1], images]

    # The model names its weights' file, so both are written under their final names.
    with replacing(output) as scratch, TemporaryDirectory("", ".partial-", output.parent) as folder:
        file = Path(folder, output.name)
        program.save(file, external_data=is_large)
        _require_equal(file, model, batches)
        if end_to_end:
            with _editing(file) as edited:
                take_raw_pixels(edited.graph, preprocessing)
        found, notes = quantise(file, check) if int8 else (check.run(file), "")
        with _editing(file) as edited:
            _finish(edited, _metadata(task, preprocessing))
            outputs = ", ".join(value.name for value in edited.graph.output)
        files, latency = sorted(Path(folder).iterdir()), check.latency(file)
        size = sum(path.stat().st_size for path in files)
        for path in files[1:]:
            with replacing(output.with_name(path.name)) as beside:
                path.replace(beside)
        file.replace(scratch)
    usage = _USAGE
    if end_to_end:
        usage = _USAGE_END_TO_END_DEEP if preprocessing.is_deep else _USAGE_END_TO_END
    value_range = preprocessing.to_record()["value_range"]
    return (
        f"Wrote {' and '.join(str(output.with_name(path.name)) for path in files)}\n"
        f"Size: {decimal(size)}.\n{notes}Latency: {latency}\n"
        f"Agreement with predict: {check.agreement(found)}\n\n"
        + usage.format(file=str(output), outputs=outputs, shape=shape, value_range=value_range)
    )


def _trace(model: nn.Module, images: torch.Tensor, names: list[str]) -> "torch.onnx.ONNXProgram":
    """More than one image stands for any number."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=names,
                dynamic_shapes=({0: "batch"},) if len(images) > 1 else None,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export it: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    return program


@torch.no_grad()
def _require_equal(file: Path, model: nn.Module, batches: list[torch.Tensor]) -> None:
    session = open_session(file)
    for batch in batches:
        found, expected = session.run(None, {"images": batch.numpy()})[0], model(batch)[0].numpy()
        difference = np.abs(found - expected).max()
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise UserError(f"The ONNX model's scores are off by {difference:.3g}; not kept.")


@contextmanager
def _editing(file: Path) -> Iterator[onnx.ModelProto]:
    model = onnx.load(file, "protobuf", load_external_data=False)
    yield model
    file.write_bytes(model.SerializeToString())


def _finish(model: onnx.ModelProto, metadata: dict[str, Any]) -> None:
    if len(model.graph.output) > 1:
        del model.graph.output[0]  # only the check needed it
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    model.producer_name = "pytorch"  # by which a later export knows that it may replace the file
    onnx.helper.set_model_props(model, {key: json.dumps(metadata[key]) for key in metadata})


def _metadata(task: Task, preprocessing: Preprocessing) -> dict[str, Any]:
    settings = {"image_size": preprocessing.image_size, "fit": preprocessing.fit}
    return {
        "format_version": FORMAT_VERSION,
        "classes": task.classes,
        "preprocessing": settings | preprocessing.to_record(),
        # The rest of the record is in the graph, and must not be applied again.
        "task": {
            key: part
            for key, part in task.to_record().items()
            if key in ("name", "thresholds", "columns")
        },
    }
