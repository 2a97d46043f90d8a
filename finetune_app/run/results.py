"""What a run leaves about its best model: scores, calibration, thresholds, novelty and mistakes.

Each follows from `Predictions` of held-out images: the validation split's, or those of all folds.
All ranks call these functions.
"""

import io
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core.config import RunConfig
from finetune_app.core.deadline import NOVELTY_SECONDS
from finetune_app.core.files import write_record, write_text
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.inference.predict import write_table
from finetune_app.models.for_updates import StoredFeatures
from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Novelty, Observed
from finetune_app.run.assemble import Setup
from finetune_app.run.features import (
    features_to_store,
    marks_of,
    pixels_of,
    stores_features,
    training_pixels,
)
from finetune_app.tasks import predictions
from finetune_app.tasks.paired import write_held_out
from finetune_app.tasks.predictions import Predictions
from finetune_app.tasks.task import PredictOptions, Scores, Task
from finetune_app.training.best_model import BestModel
from finetune_app.training.head_fit import fittable_parameters

_MISTAKES_KEPT = 24
# With more classes come more images, so all of their logits would grow with the square.
_MAX_LOGITS = 10_000_000
_ALWAYS_KEPT_IMAGES = 1000  # these also set the scale of novelty
# Novelty clusters the features of so many training images.
_MIN_CLUSTERED = 64
_MAX_CLUSTERED = 2048

Summary = dict[str, Any]


class Scored(NamedTuple):
    summary: Summary  # some of its fields
    novelty: Novelty | None
    features: StoredFeatures | None  # for updates, on rank 0 alone


@dataclass(frozen=True)
class OutOfFold:
    """Each image's prediction by the model that never saw it, in the order of their numbers."""

    predictions: Predictions
    novelty: np.ndarray  # among the images of its own fold
    signs: np.ndarray  # what the shipped model's novelty is ranked among
    summaries: Mapping[int, Summary]  # each fold's, by its number


def wants_refit(setup: Setup, best: BestModel) -> bool:
    """Whether the shipped head is fitted on the validation images too."""
    dataset = setup.plan.dataset
    config = setup.plan.config
    if dataset.has_users_validation or not len(dataset.splits[VALIDATION]):
        return False
    if config.train.refit == "auto":
        wanted = best.has_fitted_head and config.thaw.planner == "auto"
    else:
        wanted = config.train.refit == "true"
    return wanted and bool(fittable_parameters(setup.backbone))


def score_with_validation(best: BestModel, refit: bool, setup: Setup, folder: RunFolder) -> Scored:
    """This calibrates the task, so the final model folder and validation scores come after it."""
    if refit and not best.has_fitted_head:  # what is scored must be of the kind that ships
        best.replace_head()

    # The pass that calibration needs also gives novelty the features of its first images.
    first, rest = np.split(_sample(best.dataset, VALIDATION), [_ALWAYS_KEPT_IMAGES])
    started = time.perf_counter()
    with_features = best.logits_and_features(VALIDATION, first)
    seconds_per_image = (time.perf_counter() - started) / len(first)
    with_features = predictions.concatenate([with_features, *best.gone_validation()])
    held_out = with_features
    if len(rest):
        held_out = predictions.concatenate([with_features, _validation_logits(best, rest)])

    calibration = _calibrate(best, held_out, folder)
    limits = setup.plan.config.run
    count = best.world.on_main(lambda: images_to_cluster(limits, seconds_per_image))
    novelty = fit_novelty(best, count, with_features, setup)
    features = None
    if stores_features(best, setup):
        others = [best.logits_and_features(VALIDATION, rest)] if refit and len(rest) else []
        features = features_to_store(best, with_features, others, refit, setup)
    if refit:
        best.refit()
    validation = best.reduced(VALIDATION)
    test = _score_test(best, validation, held_out, VALIDATION, folder)
    return Scored({"calibration": calibration, "test": test, "refit": refit}, novelty, features)


def score_without_validation(best: BestModel, setup: Setup, folder: RunFolder) -> Scored:
    """For one label a class. Calibration and novelty need held-out images, so it has neither."""
    test = None
    if len(best.dataset.splits[TEST]):
        rows = best.logits(TEST, np.arange(len(best.dataset.splits[TEST])))
        test = split_scores(best.task, rows, best.dataset, TEST)
        best.world.on_main(lambda: _write_mistakes(best, rows, TEST, folder))
    else:
        best.world.on_main(lambda: write_record(folder.mistakes, {"split": TEST, "mistakes": []}))
    summary = {"calibration": None, "test": test, "refit": False, "searched": False}
    return Scored(summary, None, features_to_store(best, None, [], True, setup))


def score_with_folds(
    best: BestModel, out_of_fold: OutOfFold, setup: Setup, folder: RunFolder
) -> Scored:
    """For a model that has no validation images of its own. `seconds` are those of the folds."""
    dataset = best.dataset
    task = best.task
    everything = out_of_fold.predictions

    # Before calibration, as in the folds. Two training images stand in for held-out ones, until
    # the folds' take their place.
    stand_ins = best.logits_and_features(TRAIN, np.arange(2))
    novelty = fit_novelty(best, out_of_fold.summaries[1]["clustered"], stand_ins, setup)
    novelty.rank_among(torch.from_numpy(out_of_fold.signs))

    held_out = everything.take(_sample(dataset, VALIDATION))
    calibration = _calibrate(best, held_out, folder)
    test = _score_test(best, everything, held_out, "out-of-fold", folder)
    best.world.on_main(lambda: write_text(folder.out_of_fold, _as_csv(out_of_fold, dataset, task)))

    pooled = split_scores(task, everything, dataset, VALIDATION)
    folds = []
    for number, fold_summary in out_of_fold.summaries.items():
        rows = everything.take(dataset.folds[everything.indices] == number)
        facts = {key: fold_summary[key] for key in ("fold", "model", "step", "seconds")}
        folds.append(facts | predictions.scores_of_part(task, rows))
    summary = {
        "calibration": calibration,
        "test": test,
        "refit": False,
        "searched": False,  # no score has steered this model's training
        "seconds": sum(fold["seconds"] for fold in folds),
        "validation": {"step": best.step, **pooled},
        "cross_validation": pooled | {"folds": folds},
    }
    features = None
    if stores_features(best, setup):
        features = features_to_store(best, None, [], True, setup)
    return Scored(summary, novelty, features)


def split_scores(task: Task, scored: Predictions, dataset: Dataset, split: str) -> Scores:
    """The scores of a whole split, and what a reader needs to know to trust them."""
    return predictions.judged_scores(task, scored) | {
        "left_out": len(dataset.left_out.get(split, ())),
        "groups": len(np.unique(scored.groups)),
        "look_alikes": len(dataset.look_alikes_across(split)),
        "learned_before": int(dataset.relations.was_learned[scored.at_hand().indices].sum()),
    }


def images_to_cluster(limits: RunConfig, seconds_per_image: float) -> int:
    """They are nearly free where the trunk is cached."""
    if limits.minutes:
        return int(np.clip(NOVELTY_SECONDS / seconds_per_image, _MIN_CLUSTERED, _MAX_CLUSTERED))
    return _MAX_CLUSTERED // 8 if limits.max_steps else _MAX_CLUSTERED


def fit_novelty(best: BestModel, count: int, held_out: Predictions, setup: Setup) -> Novelty:
    """From `count` training images, and scaled on the held-out ones, which have features."""
    train = best.dataset.splits[TRAIN]
    positions = np.random.default_rng(0).permutation(len(train))
    if stores_features(best, setup):  # which needs them all anyway
        gone = [best.gone.train] if best.gone else []
        features = predictions.concatenate([best.training_features, *gone]).features
        features = features[np.random.default_rng(0).permutation(len(features))[:count]]
    else:
        features = best.logits_and_features(TRAIN, positions[:count]).features

    def fit() -> Novelty:
        return Novelty.fit(
            features.nan_to_num(0, 0, 0),
            training_pixels(setup),
            observed(held_out, setup),
            best.feature_layer,
            best.task.softmax_scale,
        )

    return best.world.on_main(fit)


def observed(held_out: Predictions, setup: Setup) -> Observed:
    """All that novelty looks at."""
    pixels = pixels_of(held_out.indices, setup)
    return Observed(torch.from_numpy(held_out.logits), held_out.features, pixels)


def _sample(dataset: Dataset, split: str) -> np.ndarray:
    """Positions among the `scored` images, in a random order, of those whose logits are kept."""
    positions = np.random.default_rng(0).permutation(len(dataset.scored[split]))
    return positions[: max(_ALWAYS_KEPT_IMAGES, _MAX_LOGITS // len(dataset.classes))]


def _validation_logits(best: BestModel, positions: np.ndarray) -> Predictions:
    if not best.task.keeps_logits:
        return best.logits(VALIDATION, positions)
    stored = best.reduced(VALIDATION).take(positions)  # which saves a pass
    return Predictions.of(best.dataset, stored.indices, logits=stored.reduced)


def _calibrate(best: BestModel, held_out: Predictions, folder: RunFolder) -> Scores | None:
    calibration = predictions.calibrate(best.task, held_out)
    if not best.task.numbers.all():
        table = predictions.thresholds_csv(best.task, held_out)
        best.world.on_main(lambda: write_text(folder.thresholds, table))
    return calibration


def _score_test(
    best: BestModel, validation: Predictions, sample: Predictions, name: str, folder: RunFolder
) -> Scores | None:
    """Also keeps both splits' predictions, and writes the worst mistakes.

    Those are the test split's, or without one the validation `sample`'s, under this name.
    """
    dataset = best.dataset
    scored = {VALIDATION: validation}
    if len(dataset.splits[TEST]):
        name = TEST
        sample = best.logits(TEST, np.sort(_sample(dataset, TEST)))
        scored[TEST] = sample if len(sample) == len(dataset.splits[TEST]) else best.reduced(TEST)
    best.world.on_main(lambda: _write_mistakes(best, sample.at_hand(), name, folder))
    best.world.on_main(lambda: _write_held_out(best, scored, folder))
    return split_scores(best.task, scored[TEST], dataset, TEST) if TEST in scored else None


def _write_held_out(best: BestModel, scored: dict[str, Predictions], folder: RunFolder) -> None:
    """For paired tests between runs, in which an image goes by its file's digest."""
    by_mark = {}
    for split, rows in scored.items():
        by_mark[split] = replace(rows, indices=marks_of(rows.indices, best))
    write_held_out(folder.held_out, best.task, by_mark)


def _write_mistakes(best: BestModel, scored: Predictions, split: str, folder: RunFolder) -> None:
    dataset = best.dataset
    mistakes = [
        {
            "name": dataset.name(mistake.image),
            "index": mistake.image,
            "output": mistake.output,
            "label": dataset.source.label(mistake.image),
            "predicted": mistake.predicted,
            "confidence": mistake.confidence,
            "thumbnail": thumbnail(dataset.original(mistake.image)),
        }
        for mistake in predictions.worst_mistakes(best.task, scored, _MISTAKES_KEPT)
    ]
    write_record(folder.mistakes, {"split": split, "mistakes": mistakes})


def _as_csv(out_of_fold: OutOfFold, dataset: Dataset, task: Task) -> str:
    answer = task.answerer(PredictOptions())
    indices = out_of_fold.predictions.indices.tolist()
    values = task.values(out_of_fold.predictions.logits)
    novelties = out_of_fold.novelty.astype(float).round(6).tolist()
    rows = (
        {
            "path": dataset.name(index),
            "fold": int(dataset.folds[index]),
            "truth": dataset.source.label(index),
            **answer(row),
            "novelty": novelty,
            "unfamiliar": novelty > UNFAMILIAR_ABOVE,
        }
        for index, row, novelty in zip(indices, values, novelties, strict=True)
    )
    text = io.StringIO()
    write_table(rows, text)
    return text.getvalue()
