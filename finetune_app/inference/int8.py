"""Quantise an ONNX file as far as its score and its novelty on labelled photos allow."""

import logging
import math
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization

from finetune_app.inference.export_check import Check, NoveltyErrors
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, listing
from finetune_app.tracking.wording import metric_title

_MOST_LOSS = 0.01
# About 5% of ordinary photos are unfamiliar, so a file that flags none of them is well past this.
_MOST_OTHER_FLAGS = 0.02
_MOST_NOVELTY_DIFFERENCE = 0.05
_CALIBRATION_IMAGES, _ENOUGH_IMAGES = 64, 300
# The shares of the layers that stay in float, tried in turn. The first layers have the widest
# ranges and the fewest weights, so keeping them mends most and costs least.
_IN_FLOAT = (0, 0.1, 0.25, 0.5, 0.75)


def quantise(file: Path, check: Check) -> tuple[np.ndarray, str]:
    """Replaces the file. Returns what `check.run` finds for it, and lines for the report."""
    if len(check.outputs) < _ENOUGH_IMAGES:
        terminal.say(
            f"Warning: {len(check.outputs)} photos are few to show a loss of one point. "
            f"Give --check {_ENOUGH_IMAGES} or more.",
            stderr=True,
        )
    layers, tried = _layers(file), []
    with TemporaryDirectory(dir=file.parent) as folder:
        trial = Path(folder, "int8.onnx")
        without_novelty = Path(folder, "without novelty.onnx")  # the smallest that keeps the score
        for kept in sorted({math.ceil(share * len(layers)) for share in _IN_FLOAT} - {len(layers)}):
            _quantise_layers(file, trial, layers[kept:], check)
            loss, metric = _loss(check, found := check.run(trial))
            which = f"all but the first {kept}" if kept else "all"
            tried.append(
                f"{which} of {len(layers)} layers below the head: "
                f"{100 * max(loss, 0):.1f} points of {metric} lost"
            )
            if errors := check.novelty_errors(found):
                tried[-1] += (
                    f", novelty off by {errors.mean_difference:.2f}, "
                    f"another `unfamiliar` for {errors.other_flags:.1%}"
                )
            if round(loss, 9) > _MOST_LOSS:
                continue
            if not errors or _is_close(errors):
                return found, _replace(file, trial, tried)
            if not without_novelty.exists():
                _drop_novelty(trial, without_novelty)
        if without_novelty.exists():
            terminal.say(
                "Warning: int8 changes this model's novelty, so the file has no `novelty` output. "
                "If you need it, export without --int8.",
                stderr=True,
            )
            return check.run(without_novelty), _replace(file, without_novelty, tried)
    if not tried:
        raise UserError("This model has no convolution or linear layer below its head to quantise.")
    raise UserError(
        f"In int8 this model loses more than a point, so no file was written. Tried:"
        f"{listing(tried)}\nExport it without --int8, or train a ResNet, which takes int8 well."
    )


def _is_close(errors: NoveltyErrors) -> bool:
    has_same_flags = errors.other_flags <= _MOST_OTHER_FLAGS
    return has_same_flags and errors.mean_difference <= _MOST_NOVELTY_DIFFERENCE


def _drop_novelty(file: Path, output: Path) -> None:
    """With the nodes and weights that only it needs."""
    model = onnx.load(file, "protobuf")
    inputs = [value.name for value in model.graph.input]
    outputs = [value.name for value in model.graph.output if value.name != "novelty"]
    onnx.save(onnx.utils.Extractor(model).extract_model(inputs, outputs), output, "protobuf")


def _replace(file: Path, quantised: Path, tried: list[str]) -> str:
    """Returns lines for the report."""
    share = quantised.stat().st_size / file.stat().st_size
    quantised.replace(file)
    return f"int8: {share:.0%} of the size in float. Tried:{listing(tried)}\n"


def _layers(file: Path) -> list[str]:
    """The nodes with weights that lead to the first output, in order and without the head."""
    graph = onnx.load(file, "protobuf").graph
    weights = {tensor.name for tensor in graph.initializer}
    needed, layers = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights:
                layers.append(node.name)
    return layers[:0:-1]


def _quantise_layers(file: Path, output: Path, layers: list[str], check: Check) -> None:
    model, feeds = onnx.load(file, "protobuf"), islice(check.feeds(), _CALIBRATION_IMAGES)
    # These merge into a quantised layer before them, and are left alone after any other.
    merging = [node.name for node in model.graph.node if node.op_type in ("Relu", "MaxPool")]
    logging.disable(logging.WARNING)  # onnxruntime advises through the root logger
    try:
        quantization.quantize_static(
            model,
            output,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Gemm", "MatMul", "Relu", "MaxPool"],
            nodes_to_quantize=layers + merging,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # With signed weights, sums overflow on CPUs without VNNI, and only there.
            weight_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},  # one odd photo must not set a range
        )
    finally:
        logging.disable(logging.NOTSET)


def _loss(check: Check, found: np.ndarray) -> tuple[float, str]:
    """The largest, with the name of its metric."""
    task, before, after = check.task, check.scores(check.outputs), check.scores(found)
    losses = {
        metric_title(metric): task.goodness(before, metric) - task.goodness(after, metric)
        for metric in task.key_metrics
        if not task.is_error(metric) and before[metric] is not None
    }
    losses |= task.expected_losses(check.outputs[:, :-1], found[:, :-1])
    return max((loss, metric) for metric, loss in losses.items())
