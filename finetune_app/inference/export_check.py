"""Compare an ONNX file with `predict`, and quantise it as far as that comparison allows."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from PIL import Image

from finetune_app.core import hardware, terminal
from finetune_app.core.deadline import median_seconds
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.core.world import World
from finetune_app.data.images.decode import decode, upright
from finetune_app.data.images.formats import read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.inference.evaluate import LabelledImages
from finetune_app.inference.predictor import Predictor
from finetune_app.models.novelty import UNFAMILIAR_ABOVE
from finetune_app.tasks.predictions import Predictions, scores
from finetune_app.tasks.task import Scores, Task
from finetune_app.tracking.wording import metric_text, metric_title

Feed = dict[str, np.ndarray]  # one image, under the name of the file's input
# As `evaluate` takes them: class folders or a label file, a split, and keys of `data`.
Labelled = tuple[Path, str | None, Mapping[str, Any]]

_GENERATED_SIZES = ((640, 480), (300, 400), (200, 200), (96, 64))
_TIMED_RUNS = 11

# What int8 may change. The messages call this loss "a point".
_MAX_SCORE_LOSS = 0.01
# About 5% of ordinary photos are unfamiliar, so a file that flags none of them is well past this.
_MAX_CHANGED_FLAGS = 0.02
_MAX_NOVELTY_DIFFERENCE = 0.05
# With fewer photos, a loss of one point is lost in the noise.
_MIN_CHECK_IMAGES = 300
_CALIBRATION_IMAGES = 64
# The shares of the layers that stay in float, tried in turn. The first layers have the widest
# ranges and the fewest weights, so keeping them mends most and costs least.
_FLOAT_SHARES = (0, 0.1, 0.25, 0.5, 0.75)
_WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")
# These merge into a quantised layer before them, and are left alone after any other.
_MERGING_OPS = ("Relu", "MaxPool")


class Outputs(NamedTuple):
    """What a model or a file gives for the images of a check."""

    logits: np.ndarray  # (N, C), before calibration
    novelty: np.ndarray  # (N,), NaN where there is none


class NoveltyErrors(NamedTuple):
    mean_difference: float
    changed_flags: float  # the share of images whose `unfamiliar` differs

    @property
    def are_small(self) -> bool:
        return (
            self.changed_flags <= _MAX_CHANGED_FLAGS
            and self.mean_difference <= _MAX_NOVELTY_DIFFERENCE
        )


@dataclass(frozen=True)
class Check:
    """Images as an ONNX file takes them, one at a time, with what `predict` gives for them."""

    task: Task
    feeds: Callable[[], Iterator[Feed]]
    expected: Outputs
    predictions: Predictions | None = None  # those of `predict`, if the images have labels

    @classmethod
    def on_photos(cls, predictor: Predictor, labelled: Labelled, end_to_end: bool) -> Self:
        preprocessing = predictor.preprocessing
        images = LabelledImages(predictor, *labelled)
        rows = dict(images.rows())
        # Class folders come in order, and the first photos set the ranges of int8.
        indices = np.random.default_rng(0).permutation(list(rows))
        expected = _split_columns(np.stack([rows[index] for index in indices]))
        predictions = images.predictions(indices, logits=expected.logits)

        def feeds() -> Iterator[Feed]:
            read_pixels = upright if end_to_end else decode
            for index in indices.tolist():
                content = read_file(images.source.path(index))
                pixels = np.array(read_pixels(content, preprocessing))
                yield _feed(pixels, preprocessing, end_to_end)

        return cls(predictor.task, feeds, expected, predictions)

    @classmethod
    def on_generated(cls, predictor: Predictor, end_to_end: bool) -> Self:
        preprocessing = predictor.preprocessing
        height, width, channels = preprocessing.decoded_shape
        random = np.random.default_rng(0)
        if end_to_end:
            images = [_smooth_noise(random, channels, size) for size in _GENERATED_SIZES]
            decoded = [decode(Image.fromarray(image), preprocessing) for image in images]
        else:
            images = [_smooth_noise(random, channels, (width, height)) for _ in _GENERATED_SIZES]
            decoded = images
        rows = predictor.logits_and_novelty(torch.from_numpy(np.stack(decoded))).numpy()

        def feeds() -> Iterator[Feed]:
            for image in images:
                yield _feed(image, preprocessing, end_to_end)

        return cls(predictor.task, feeds, _split_columns(rows))

    def run(self, file: Path) -> Outputs:
        """The file's first output must still be its calibrated logits, or its values."""
        session = open_session(file)
        has_novelty = session.get_outputs()[-1].name == "novelty"
        logits = np.full(self.expected.logits.shape, np.nan)
        novelty = np.full(len(logits), np.nan)
        for row, feed in enumerate(self.feeds()):
            results = session.run(None, feed)
            logits[row] = (results[0].ravel() - self.task.shift) / self.task.scale
            if has_novelty:
                novelty[row] = results[-1]
        return Outputs(logits, novelty)

    def scores_before_and_after(self, actual: Outputs) -> tuple[Scores, Scores]:
        """The scores of `predict`, and those of the file."""
        assert self.predictions is not None
        exported = replace(self.predictions, logits=actual.logits.astype(np.float32))
        return scores(self.task, self.predictions), scores(self.task, exported)

    def largest_loss(self, actual: Outputs) -> tuple[float, str]:
        """How much the file loses in the metric that suffers most, and that metric's name."""
        task = self.task
        before, after = self.scores_before_and_after(actual)
        losses = {}
        for metric in task.key_metrics:
            if not task.is_error(metric) and before[metric] is not None:
                loss = task.goodness(before, metric) - task.goodness(after, metric)
                losses[metric_title(metric)] = loss
        for output in task.outputs:
            prefix = f"{output.name} " if output.is_column else ""
            expected_losses = output.expected_losses(
                self.expected.logits[:, output.span], actual.logits[:, output.span]
            )
            losses |= {prefix + name: loss for name, loss in expected_losses.items()}
        return max((loss, metric) for metric, loss in losses.items())

    def novelty_errors(self, actual: Outputs) -> NoveltyErrors | None:
        """None where the file gives no novelty."""
        if np.isnan(actual.novelty).all():
            return None
        in_file = actual.novelty.round(6)
        in_model = self.expected.novelty.astype(float).round(6)
        is_changed = (in_file > UNFAMILIAR_ABOVE) != (in_model > UNFAMILIAR_ABOVE)
        return NoveltyErrors(np.abs(in_file - in_model).mean(), is_changed.mean())

    def agreement(self, actual: Outputs) -> str:
        """How close the file is to `predict`, for the report."""
        task = self.task
        file_values = task.values(actual.logits)
        model_values = task.values(self.expected.logits)
        difference = np.abs(file_values - model_values).max()
        if task.numbers.any():
            parts = [f"Values differ by {difference:.2g} at most."]
        else:
            is_same = [
                task.describe(file_row) == task.describe(model_row)
                for file_row, model_row in zip(file_values, model_values, strict=True)
            ]
            parts = [
                f"It gives the same answer for {np.mean(is_same):.1%}.",
                f"Probabilities differ by {difference:.2g} at most.",
            ]
        if errors := self.novelty_errors(actual):
            parts.append(
                f"Novelty differs by {errors.mean_difference:.2g} on average, which changes "
                f"`unfamiliar` for {errors.changed_flags:.1%}."
            )

        count = len(actual.logits)
        if self.predictions is None:
            images = f"{count} generated images (--check takes your own)"
        else:
            images = counted(count, "photo")
            metric = task.metrics[0]
            before, after = self.scores_before_and_after(actual)
            parts.append(
                f"Its {metric_title(metric)} is {metric_text(metric, after[metric])}, and that "
                f"of predict {metric_text(metric, before[metric])}."
            )
        return f"The file was compared with predict on {images}:{listing(parts)}"

    def latency(self, file: Path) -> str:
        session = open_session(file)
        feeds = cycle(list(islice(self.feeds(), _TIMED_RUNS)))  # decoded before the timing
        seconds = median_seconds(
            lambda: session.run(None, next(feeds)), lambda times: len(times) < _TIMED_RUNS
        )
        threads = session.get_session_options().intra_op_num_threads
        return f"{1000 * seconds:.1f} ms for one image, on {counted(threads, 'CPU thread')} here."


def open_session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = hardware.cores_per_rank(World())
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def _split_columns(rows: np.ndarray) -> Outputs:
    """For rows of `Predictor.logits_and_novelty`."""
    return Outputs(logits=rows[:, :-1], novelty=rows[:, -1])


def _smooth_noise(random: np.random.Generator, channels: int, size: tuple[int, int]) -> np.ndarray:
    coarse = random.integers(0, 256, (channels, 12, 12), np.uint8)
    return np.dstack([np.asarray(Image.fromarray(plane).resize(size)) for plane in coarse])


def _feed(pixels: np.ndarray, preprocessing: Preprocessing, end_to_end: bool) -> Feed:
    if end_to_end:
        return {"image": pixels}
    return {"images": preprocessing.centre_view(torch.from_numpy(pixels[None])).numpy()}


def quantise(file: Path, check: Check) -> tuple[Outputs, str]:
    """Replace the file with the smallest int8 model that keeps its score and its novelty.

    Failing that, it takes the smallest that keeps the score, and removes its novelty. Returns the
    new file's outputs, and lines for the report.
    """
    image_count = len(check.expected.logits)
    if image_count < _MIN_CHECK_IMAGES:
        terminal.say(
            f"Warning: {image_count} photos are too few to show a drop of one point for sure. "
            f"Use {_MIN_CHECK_IMAGES} or more if you can.",
            stderr=True,
        )
    layers = _layers_below_head(file)
    if not layers:
        raise UserError("This model has no convolution or linear layer below its head to quantise.")
    float_counts = {math.ceil(share * len(layers)) for share in _FLOAT_SHARES} - {len(layers)}

    attempts = []
    with TemporaryDirectory(dir=file.parent) as folder:
        candidate = Path(folder, "int8.onnx")
        fallback = Path(folder, "without novelty.onnx")
        for float_count in sorted(float_counts):
            _quantise_layers(file, candidate, layers[float_count:], check)
            outputs = check.run(candidate)
            loss, metric = check.largest_loss(outputs)
            novelty_errors = check.novelty_errors(outputs)

            attempt = (
                f"With {len(layers) - float_count} of {len(layers)} layers in int8, {metric} "
                f"drops by {100 * max(loss, 0):.1f} points"
            )
            if novelty_errors:
                attempt += (
                    f", novelty moves by {novelty_errors.mean_difference:.2f}, and "
                    f"`unfamiliar` changes for {novelty_errors.changed_flags:.1%}"
                )
            attempts.append(f"{attempt}.")

            if round(loss, 9) > _MAX_SCORE_LOSS:
                continue
            if not novelty_errors or novelty_errors.are_small:
                return outputs, _keep(candidate, file, attempts, attempts[-1])
            if not fallback.exists():
                _drop_novelty(candidate, fallback)
                fallback_attempt = attempts[-1]

        if not fallback.exists():
            raise UserError(
                f"In int8 this model loses more than a point, so no file was written. Tried:"
                f"{listing(attempts)}\n"
                "Export it without --int8, or train a ResNet, which takes int8 well."
            )
        terminal.say(
            "Warning: int8 changes this model's novelty, so the file has no `novelty` output. "
            "If you need it, export without --int8.",
            stderr=True,
        )
        outputs = check.run(fallback)
        return outputs, _keep(fallback, file, attempts, fallback_attempt)


def _layers_below_head(file: Path) -> list[str]:
    """The nodes with weights that lead to the first output, in order and without the last."""
    graph = onnx.load(file, "protobuf").graph
    weights = {tensor.name for tensor in graph.initializer}
    needed = {graph.output[0].name}
    layers = []
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            continue
        needed.update(node.input)
        if node.op_type in _WEIGHTED_OPS and node.input[1] in weights:
            layers.append(node.name)
    layers.reverse()
    return layers[:-1]


def _quantise_layers(file: Path, output: Path, layers: list[str], check: Check) -> None:
    model = onnx.load(file, "protobuf")
    merging = [node.name for node in model.graph.node if node.op_type in _MERGING_OPS]
    feeds = islice(check.feeds(), _CALIBRATION_IMAGES)
    logging.disable(logging.WARNING)  # onnxruntime advises through the root logger
    try:
        quantization.quantize_static(
            model,
            output,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=[*_WEIGHTED_OPS, *_MERGING_OPS],
            nodes_to_quantize=layers + merging,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # With signed weights, sums overflow on CPUs without VNNI, and only there.
            weight_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},  # one odd photo must not set a range
        )
    finally:
        logging.disable(logging.NOTSET)


def _drop_novelty(file: Path, output: Path) -> None:
    """Also drops the nodes and weights that only the novelty needs."""
    model = onnx.load(file, "protobuf")
    inputs = [value.name for value in model.graph.input]
    outputs = [value.name for value in model.graph.output if value.name != "novelty"]
    onnx.save(onnx.utils.Extractor(model).extract_model(inputs, outputs), output, "protobuf")


def _keep(quantised: Path, file: Path, attempts: list[str], kept: str) -> str:
    """Put the quantised model in the file's place, and return lines for the report."""
    share = quantised.stat().st_size / file.stat().st_size
    quantised.replace(file)
    lines = [f"{attempt} This one is kept." if attempt == kept else attempt for attempt in attempts]
    return f"In int8 it has {share:.0%} of the size. These were tried:{listing(lines)}\n"
