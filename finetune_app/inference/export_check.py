"""Run an ONNX file on some images, and compare it with `predict`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnxruntime
import torch
from PIL import Image

from finetune_app.data.decode import decode, read_file, upright
from finetune_app.inference.evaluate import predict_labelled
from finetune_app.inference.predictor import Predictor
from finetune_app.models.novelty import UNFAMILIAR_ABOVE
from finetune_app.runtime import hardware
from finetune_app.runtime.timing import median_seconds
from finetune_app.runtime.world import World
from finetune_app.tasks.task import Scores, Task
from finetune_app.tracking.wording import metric_text, metric_title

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
