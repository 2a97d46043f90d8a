"""Each image's prediction by the model that never saw it, and the results that follow from them."""

import io
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_app.data.dataset import Dataset
from finetune_app.data.folds import FOLD
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.inference.predict import write_table
from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Observed
from finetune_app.run import results
from finetune_app.run.assemble import Setup
from finetune_app.run.prepare import Job
from finetune_app.runtime.files import replacing, write_text
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.tasks.task import Question, Scores, Task
from finetune_app.training.best_model import BestModel

_PREDICTIONS = "predictions.npz"
_MOST_SIGNS = 1000


def predict_fold(
    best: BestModel, setup: Setup, clustered: int | None, folder: RunFolder
) -> tuple[Scores, int]:
    """Store the fold's predictions. Returns its scores, and how many images novelty clustered."""
    dataset, task, world = best.evaluator.dataset, setup.job.task, best.evaluator.world
    members, started = dataset.splits[FOLD], time.perf_counter()
    logits, features = best.outputs(FOLD, np.arange(len(members)))
    # From this fold's scale of a measurement to the shipped model's, on which all folds are pooled.
    own = best.evaluator.task
    in_units = logits.numpy() * own.scale + own.shift
    logits = torch.tensor((in_units - task.shift) / task.scale, dtype=logits.dtype)
    # Every fold clusters, and so does the shipped model.
    pace = (time.perf_counter() - started) / len(members) * (1 + dataset.folds.max())
    count = clustered or world.on_main(
        lambda: results.images_to_cluster(setup.job.config.run, pace)
    )
    count = min(count, len(dataset.splits[TRAIN]))
    novelty = results.fit_novelty(best, count, members, (logits, features), setup.pixels)

    def store() -> None:
        seen = Observed(logits, features, setup.pixels(members))
        shares = torch.cat(
            [novelty(Observed(*p)) for p in zip(*(t.split(256) for t in seen), strict=True)]
        )
        with replacing(folder.path / _PREDICTIONS) as scratch:
            np.savez(scratch, logits=logits, novelty=shares, signs=novelty.signs(seen))

    world.on_main(store)
    return _scores_of_part(task, logits.numpy(), dataset.targets[members]), count


def _scores_of_part(task: Task, logits: np.ndarray, targets: np.ndarray) -> Scores:
    table = task.table(logits, targets)
    return task.scores_of_part(table, targets) | {"loss": task.scores(table, targets)["loss"]}


@dataclass(frozen=True)
class OutOfFold:
    """A row for each image that is in a fold, in the order of their numbers."""

    indices: np.ndarray
    logits: np.ndarray
    novelty: np.ndarray  # among the images of its own fold
    records: Mapping[int, dict[str, Any]]  # each fold's
    # What the shipped model's novelty is ranked among, and how many images each fold clustered.
    signs: np.ndarray
    clustered: int

    @classmethod
    def read(
        cls,
        folder: RunFolder,
        job: Job,
        records: Mapping[int, dict[str, Any]],
        world: World,
    ) -> "OutOfFold":
        def load() -> dict[int, dict[str, np.ndarray]]:
            return {n: dict(np.load(folder.fold(n).path / _PREDICTIONS)) for n in records}

        stored, indices = world.on_main(load), job.dataset.scored[VALIDATION]
        order = np.argsort(np.argsort(job.dataset.folds[indices], kind="stable"))
        logits, novelty = (
            np.concatenate([own[key] for own in stored.values()])[order]
            for key in ("logits", "novelty")
        )
        signs = np.concatenate([stored[number]["signs"] for number in records])
        signs = np.random.default_rng(0).permutation(signs)[:_MOST_SIGNS]
        return cls(indices, logits, novelty, records, signs, records[1]["clustered"])

    def score(self, best: BestModel, setup: Setup, folder: RunFolder) -> dict[str, Any]:
        """What `score_best_model` does, for a model that has no validation images of its own."""
        dataset, task, world = best.evaluator.dataset, best.evaluator.task, best.evaluator.world
        self._fit_novelty(best, setup)  # before calibration, as in the folds
        sample = results.sample_of(dataset, VALIDATION)
        logits, indices = self.logits[sample], self.indices[sample]
        calibration = results.calibrate(best, logits, indices, folder)
        test = results.score_test(best, "out-of-fold", logits, indices, folder)
        world.on_main(lambda: write_text(folder.out_of_fold, self._as_csv(setup.job)))

        targets, folds = dataset.targets[self.indices], dataset.folds[self.indices]
        pooled = results.split_scores(task.table(self.logits, targets), VALIDATION, dataset, task)
        each = [
            {key: record[key] for key in ("fold", "model", "step", "seconds")}
            | _scores_of_part(task, self.logits[folds == number], targets[folds == number])
            for number, record in self.records.items()
        ]
        progress = best.state.progress
        assert progress.best
        return {
            "calibration": calibration,
            TEST: test,
            "refit": False,
            "searched": False,
            "seconds": sum(p.seconds for p in progress.phases) + sum(f["seconds"] for f in each),
            "validation": {"step": progress.best.step, **pooled},
            "cross_validation": pooled | {"folds": each},
        }

    def of_training_split(self, dataset: Dataset) -> np.ndarray:
        """The logits, with a row of NaN for each training image that is in no fold."""
        train = dataset.splits[TRAIN]
        logits = np.full((len(train), self.logits.shape[1]), np.nan, self.logits.dtype)
        logits[dataset.folds[train] > 0] = self.logits
        return logits

    def _fit_novelty(self, best: BestModel, setup: Setup) -> None:
        # Two training images stand in for held-out ones, until the folds' take their place.
        two, outputs = setup.job.dataset.splits[TRAIN][:2], best.outputs(TRAIN, np.arange(2))
        novelty = results.fit_novelty(best, self.clustered, two, outputs, setup.pixels)
        novelty.rank_among(torch.from_numpy(self.signs))
        best.state.novelty = novelty.to_arrays()

    def _as_csv(self, job: Job) -> str:
        dataset, answer = job.dataset, job.task.answerer(Question())
        shares = self.novelty.astype(float).round(6).tolist()
        rows = (
            {"path": dataset.name(index), "fold": int(dataset.folds[index])}
            | {"truth": dataset.source.label(index), **answer(values)}
            | {"novelty": share, "unfamiliar": share > UNFAMILIAR_ABOVE}
            for index, values, share in zip(
                self.indices.tolist(), job.task.values(self.logits), shares, strict=True
            )
        )
        write_table(rows, text := io.StringIO())
        return text.getvalue()
