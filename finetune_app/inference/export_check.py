"""Quantise an ONNX file as far as its score and its novelty on labelled photos allow."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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
from finetune_app.core.errors import UserError, listing
from finetune_app.core.world import World
from finetune_app.data.images.decode import decode, read_file, upright
from finetune_app.inference.evaluate import predict_labelled
from finetune_app.inference.predictor import Predictor
from finetune_app.models.novelty import UNFAMILIAR_ABOVE
from finetune_app.tasks.task import Scores, Task
from finetune_app.tracking.wording import metric_text, metric_title

# Run an ONNX file on some images, and compare it with `predict`.


Feed = dict[str, np.ndarray]
Labelled = tuple[Path, str | None, Mapping[str, Any]]  # as `evaluate` takes them

_GENERATED_SIZES = (640, 480), (300, 400), (200, 200), (96, 64)
_TIMED_RUNS = 11


def open_session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = hardware.cores_per_rank(World())
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


class NoveltyErrors(NamedTuple):
    mean_difference: float
    other_flags: float  # the share of images whose `unfamiliar` differs


@dataclass(frozen=True)
class Check:
    """Images as a file takes them, one at a time, with what `predict` makes of them."""

    task: Task
    feeds: Callable[[], Iterator[Feed]]
    outputs: np.ndarray  # the logits, then the novelty
    targets: np.ndarray | None = None

    @classmethod
    def on_photos(cls, predictor: Predictor, labelled: Labelled, raw: bool) -> Self:
        found: list[tuple[Path, np.ndarray, np.ndarray]] = []
        predict_labelled(predictor, *labelled, lambda *row: found.append(row))
        # Class folders come in order, and the first photos set the ranges of int8.
        mixed = (found[row] for row in np.random.default_rng(0).permutation(len(found)))
        paths, targets, outputs = zip(*mixed, strict=True)
        own = predictor.preprocessing

        def feeds() -> Iterator[Feed]:
            for content in map(read_file, paths):
                pixels = upright(content, own) if raw else decode(content, own)
                yield _feed(predictor, np.array(pixels), raw)

        return cls(predictor.task, feeds, np.stack(outputs), np.stack(targets))

    @classmethod
    def on_generated(cls, predictor: Predictor, raw: bool) -> Self:
        own, random = predictor.preprocessing, np.random.default_rng(0)
        height, width, channels = own.decoded_shape

        def clouds(size: tuple[int, int]) -> np.ndarray:
            coarse = random.integers(0, 256, (channels, 12, 12), np.uint8)
            return np.dstack([np.asarray(Image.fromarray(plane).resize(size)) for plane in coarse])

        images = [clouds(size if raw else (width, height)) for size in _GENERATED_SIZES]
        decoded = [decode(Image.fromarray(image), own) for image in images] if raw else images
        outputs = predictor.logits_and_novelty(torch.from_numpy(np.stack(decoded))).numpy()
        return cls(predictor.task, lambda: (_feed(predictor, i, raw) for i in images), outputs)

    def run(self, file: Path) -> np.ndarray:
        """Like `outputs`. The file's first output must still be calibrated logits, or values."""
        session, task = open_session(file), self.task
        found = np.full(self.outputs.shape, np.nan)
        has_novelty = session.get_outputs()[-1].name == "novelty"
        for row, feed in zip(found, self.feeds(), strict=True):
            rescaled, *others = session.run(None, feed)
            row[:-1] = (rescaled.ravel() - task.shift) / task.scale
            row[-1] = others[-1] if has_novelty else np.nan
        return found

    def scores(self, outputs: np.ndarray) -> Scores:
        assert self.targets is not None
        table = self.task.table(outputs[:, :-1].astype(np.float32), self.targets)
        return self.task.scores(table, self.targets)

    def novelty_errors(self, found: np.ndarray) -> NoveltyErrors | None:
        """Of what `run` found. None where the file gives no novelty."""
        if np.isnan(found[:, -1]).all():
            return None
        in_file = found[:, -1].round(6)
        in_model = self.outputs[:, -1].astype(float).round(6)
        other_flags = (in_file > UNFAMILIAR_ABOVE) != (in_model > UNFAMILIAR_ABOVE)
        return NoveltyErrors(np.abs(in_file - in_model).mean(), other_flags.mean())

    def agreement(self, found: np.ndarray) -> str:
        """Of what `run` found."""
        task, both = self.task, (found, self.outputs)
        ours, theirs = (task.values(rows[:, :-1]) for rows in both)
        kind = "values" if task.numbers.any() else "probabilities"
        parts = [f"{kind} differ by {np.abs(ours - theirs).max():.2g} at most"]
        if not task.numbers.any():
            same = [task.describe(a) == task.describe(b) for a, b in zip(ours, theirs, strict=True)]
            parts.insert(0, f"the same answer for {np.mean(same):.1%}")
        if errors := self.novelty_errors(found):
            parts.append(f"novelty differs by {errors.mean_difference:.2g} on average")
            parts.append(f"the same `unfamiliar` for {1 - errors.other_flags:.1%}")
        if self.targets is None:
            return f"on {len(found)} generated images, {'; '.join(parts)}. --check takes yours."
        metric = task.metrics[0]
        own, other = (metric_text(metric, self.scores(rows)[metric]) for rows in both)
        parts.append(f"{metric_title(metric)} {own} against {other}")
        return f"on {len(found):,} photos, {'; '.join(parts)}."

    def latency(self, file: Path) -> str:
        session, feeds = open_session(file), cycle(list(islice(self.feeds(), _TIMED_RUNS)))
        seconds = median_seconds(
            lambda: session.run(None, next(feeds)), lambda times: len(times) < _TIMED_RUNS
        )
        threads = session.get_session_options().intra_op_num_threads
        return f"{1000 * seconds:.1f} ms for one image, on {threads} CPU thread(s) here."


def _feed(predictor: Predictor, pixels: np.ndarray, raw: bool) -> Feed:
    if raw:
        return {"image": pixels}
    return {"images": predictor.preprocessing.centre_view(torch.from_numpy(pixels[None])).numpy()}


# Quantise an ONNX file as far as its score and its novelty on labelled photos allow.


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
