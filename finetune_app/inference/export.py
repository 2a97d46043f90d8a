"""`finetune-app export`: an ONNX file that is checked against PyTorch before it is kept.

A plain file takes a batch of normalised images. An end-to-end file takes the pixels of one image
of any size, and also holds the resizing, the activation and the novelty.
"""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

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
from finetune_app.models.network import capture_features
from finetune_app.models.novelty import Observed, pixel_statistics

# How far the file's scores may be from PyTorch's, as a share of the largest score.
_TOLERANCE = 1e-3
# Protocol buffers end at 2 GB. torch moves the weights out by itself from this size too.
_MAX_ONE_FILE_BYTES = 1536 * 2**20
# torch has no operators for an older one. It needs onnxruntime 1.14. Only a model that cannot be
# written in it gets torch's default.
_OLDEST_OPSET = 18
# The rest of a task's record is in the graph, and must not be applied again.
_TASK_KEYS_IN_METADATA = ("name", "thresholds", "columns")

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
# For images of over 8 bits, which Pillow's `convert` would clip to white.
_USAGE_END_TO_END_DEEP = """\
import json, numpy, onnxruntime
session = onnxruntime.InferenceSession({file!r})
image = numpy.zeros((480, 640, 3), "uint8")  # yours, scaled to 8 bits by value_range={value_range}
[{outputs}] = session.run(None, {{"image": image}})
print(json.loads(session.get_modelmeta().custom_metadata_map["classes"]), {outputs})"""

# The decoder's resizing, cropping, padding and normalisation, in ONNX's text format. A cast is to
# float (1), int64 (7) or double (11). Negative pads crop. The pads cover all axes, as onnxruntime
# misplaces named ones in an int8 model.
_PREPROCESSING_GRAPH = """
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
# As in `Preprocessing.placement`: from the image's `size` to the size that it is `scaled` to.
_SCALE_BOTH_SIDES = "scaled = Identity(target)"
_SCALE_SHORT_SIDE = """
    short = ReduceMin(size)
    product = Mul(target, size)
    exact = Div(product, short)
    scaled = Floor(exact)
"""
_SCALE_BY_RATIO = """
    ratios = Div(size, target)
    ratio = {reduction}(ratios)
    exact = Div(size, ratio)
    rounded = Round(exact)
    scaled = Max(rounded, one)
"""
# Pillow's filters, or the nearest that ONNX has.
_LINEAR = 'mode="linear", antialias=1, exclude_outside=1'
_CUBIC = 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5'
_NEAREST = 'mode="nearest", nearest_mode="round_prefer_ceil"'
_FILTERS = {"bicubic": _CUBIC, "lanczos": _CUBIC, "nearest": _NEAREST}


def export_onnx(
    predictor: Predictor, output: Path, end_to_end: bool, int8: bool, labelled: Labelled | None
) -> str:
    """Write the file, and return a report of its size, speed and agreement with `predict`."""
    preprocessing = predictor.preprocessing
    weight_bytes = sum(tensor.nbytes for tensor in predictor.module.state_dict().values())
    is_large = weight_bytes > _MAX_ONE_FILE_BYTES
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

    # The model names its weights' file, so both are written under their final names, in a folder.
    with (
        replacing(output) as scratch,
        TemporaryDirectory(prefix=".partial-", dir=output.parent) as folder,
    ):
        file = Path(folder, output.name)
        _write_float_model(predictor, file, end_to_end, is_large)
        if int8:
            onnx_outputs, int8_report = quantise(file, check)
        else:
            onnx_outputs = check.run(file)
            int8_report = ""
        output_names, opset = _finish(file, predictor)
        latency = check.latency(file)

        files = sorted(Path(folder).iterdir())  # the model, and then any file of weights
        size = sum(path.stat().st_size for path in files)
        for weights in files[1:]:
            with replacing(output.with_name(weights.name)) as weights_scratch:
                weights.replace(weights_scratch)
        file.replace(scratch)

    written = " and ".join(str(output.with_name(path.name)) for path in files)
    return (
        f"Wrote {written}\n"
        f"It takes {decimal(size)}, and needs a runtime with ONNX opset {opset}.\n"
        f"{int8_report}"
        f"It runs in {latency}\n"
        f"{check.agreement(onnx_outputs)}\nThese lines of Python run it:\n\n"
        f"{_usage(output, output_names, preprocessing, end_to_end)}"
    )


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
    """For one image: the rescaled logits, the probabilities or values, and the novelty."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self.activation = predictor.task.activate
        self.novelty = predictor.novelty

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.novelty:
            pixels = pixel_statistics(images)
            with capture_features(self.model.get_submodule(self.novelty.layer)) as features:
                logits = self.model(images)
                novelty = self.novelty(Observed(logits, features().reshape(1, -1), pixels))
        else:
            logits = self.model(images)
            novelty = torch.full([1], torch.nan)
        rescaled = logits * self.scale + self.shift
        return rescaled, self.activation(rescaled)[0], novelty[0]


def _write_float_model(
    predictor: Predictor, file: Path, end_to_end: bool, external_weights: bool
) -> None:
    """Trace the model, and test the file on other images and batch sizes than were traced."""
    allow_tracing(predictor.module)
    has_numbers = predictor.task.numbers.any()
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(3, *predictor.preprocessing.input_shape, generator=generator)
    model: nn.Module
    if end_to_end:
        model = _EndToEnd(predictor).eval()
        output_names = ["rescaled", "values" if has_numbers else "probabilities", "novelty"]
        example = images[:1]
        test_batches = [images[2:]]
    else:
        model = _Rescaled(predictor).eval()
        output_names = ["values" if has_numbers else "logits"]
        example = images[:2]
        test_batches = [images[:1], images]

    _trace(model, example, output_names).save(file, external_data=external_weights)
    _require_same_scores(file, model, test_batches)
    if end_to_end:
        with _editing(file) as onnx_model:
            take_raw_pixels(onnx_model.graph, predictor.preprocessing)


def _trace(
    model: nn.Module, example: torch.Tensor, output_names: list[str]
) -> "torch.onnx.ONNXProgram":
    """An example of more than one image gives a model for any batch size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for opset in (_OLDEST_OPSET, None):
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.onnx.export(
                    model,
                    (example,),
                    input_names=["images"],
                    output_names=output_names,
                    dynamic_shapes=({0: "batch"},) if len(example) > 1 else None,
                    opset_version=opset,
                    dynamo=True,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            failure = error
        else:
            assert program is not None
            return program
    cause = first_line(failure.__cause__ or failure)
    raise UserError(f"torch cannot export it: {cause}") from failure


@torch.no_grad()
def _require_same_scores(file: Path, model: nn.Module, batches: list[torch.Tensor]) -> None:
    session = open_session(file)
    for batch in batches:
        actual = session.run(None, {"images": batch.numpy()})[0]
        expected = model(batch)[0].numpy()
        difference = np.abs(actual - expected).max()
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):  # a NaN fails too
            raise UserError(f"The ONNX model's scores are off by {difference:.3g}; not kept.")


def take_raw_pixels(graph: onnx.GraphProto, preprocessing: Preprocessing) -> None:
    """Make a graph for one normalised image take a uint8 `image` (height, width, 3) instead."""
    front = onnx.compose.add_prefix_graph(
        _preprocessing_graph(preprocessing), "fit/", rename_inputs=False, rename_outputs=False
    )
    for position, node in enumerate(front.node):
        graph.node.insert(position, node)
    graph.initializer.extend(front.initializer)
    graph.value_info.append(graph.input.pop())
    graph.input.extend(front.input)


def _preprocessing_graph(preprocessing: Preprocessing) -> onnx.GraphProto:
    mode = preprocessing.crop_mode
    input_size = np.array(preprocessing.input_size, float)
    target = np.floor(input_size / preprocessing.crop_pct)
    if mode == "squash":
        scaling = _SCALE_BOTH_SIDES
    elif mode == "border":
        scaling = _SCALE_BY_RATIO.format(reduction="ReduceMax")
    elif mode == "center" and target[0] == target[1]:
        scaling = _SCALE_SHORT_SIDE
    else:
        scaling = _SCALE_BY_RATIO.format(reduction="ReduceMin")
    resample = _FILTERS.get(preprocessing.interpolation, _LINEAR)
    graph = onnx.parser.parse_graph(_PREPROCESSING_GRAPH.format(scaling=scaling, filter=resample))

    mean = 255 * np.reshape(preprocessing.mean, (-1, 1, 1))
    std = 255 * np.reshape(preprocessing.std, (-1, 1, 1))
    fill = mean.round() if mode == "border" else np.zeros_like(mean)
    constants = {
        "target": target,
        "wanted": input_size,
        "one": 1.0,
        "two": 2.0,
        "first": [0],
        "leading": [1, 3],
        "none": [0.0, 0.0],
        "fill": fill.astype(np.float32),
        "mean_above_fill": (mean - fill).astype(np.float32),
        "std": std.astype(np.float32),
    }
    node_inputs = {name for node in graph.node for name in node.input}
    for name in sorted(node_inputs & constants.keys()):
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[name]), name))
    return graph


def _finish(file: Path, predictor: Predictor) -> tuple[list[str], int]:
    """Add the metadata and remove what must not ship. Returns the outputs' names and the opset."""
    preprocessing = predictor.preprocessing
    task_record = predictor.task.to_record()
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": predictor.task.classes,
        "preprocessing": {
            "image_size": preprocessing.image_size,
            "fit": preprocessing.fit,
            **preprocessing.to_record(),
        },
        "task": {key: task_record[key] for key in task_record if key in _TASK_KEYS_IN_METADATA},
    }
    with _editing(file) as model:
        if len(model.graph.output) > 1:
            del model.graph.output[0]  # `rescaled`, which only the check needed
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with this machine's paths
        model.producer_name = "pytorch"  # by which a later export knows that it may replace it
        onnx.helper.set_model_props(model, {key: json.dumps(metadata[key]) for key in metadata})
        # torch states its newest, and an older runtime then refuses a file that it could run.
        [opset] = {entry.version for entry in model.opset_import if not entry.domain}
        model.ir_version = onnx.helper.find_min_ir_version_for(
            [onnx.helper.make_opsetid("", opset)]
        )
    return [output.name for output in model.graph.output], opset


@contextmanager
def _editing(file: Path) -> Iterator[onnx.ModelProto]:
    model = onnx.load(file, "protobuf", load_external_data=False)
    yield model
    file.write_bytes(model.SerializeToString())


def _usage(
    file: Path, output_names: list[str], preprocessing: Preprocessing, end_to_end: bool
) -> str:
    """Lines of Python that run the file."""
    if not end_to_end:
        template = _USAGE
    elif preprocessing.is_deep:
        template = _USAGE_END_TO_END_DEEP
    else:
        template = _USAGE_END_TO_END
    return template.format(
        file=str(file),
        outputs=", ".join(output_names),
        shape=(1, *preprocessing.input_shape),
        value_range=preprocessing.to_record()["value_range"],
    )
