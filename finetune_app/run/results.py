"""What a run leaves for people and scripts: its summary and its worst mistakes."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.training.job import Job
from finetune_app.training.state import State
from finetune_app.training.validation import Predictions, predict_split
from finetune_app.training.views import image_reader

_MISTAKES_KEPT, _THUMBNAIL_SIDE = 24, 128
_PHASE_FIELDS = (
    *("name", "stages", "trainable_parameters"),
    *("first_step", "steps", "seconds", "accuracy"),
)


def score_test_split(job: Job, state: State) -> dict[str, Any] | None:
    """Replaces the live weights with the best ones, so it comes after the last checkpoint."""
    if not len(job.dataset.splits[TEST]):
        return None
    state.engine.load(state.best_weights)
    return predict_split(job, state.engine, TEST, image_reader(job, TEST)).scores(job, TEST)


def summarize(job: Job, state: State) -> dict[str, Any]:
    progress, validation = state.progress, None
    if progress.best and state.best_predictions:
        validation = {"step": progress.best.step, **state.best_predictions.scores(job, VALIDATION)}
    return {
        "model": job.backbone.architecture.name,
        "engine": job.strategy.name,
        "world_size": job.world.size,
        "precision": job.precision,
        "steps": progress.step,
        "steps_left": job.schedule.steps_left(progress),
        "seconds": sum(record.seconds for record in progress.phases),
        "classes": list(job.dataset.classes),
        "train_samples": len(job.dataset.splits[TRAIN]),
        "phases": [{key: vars(record)[key] for key in _PHASE_FIELDS} for record in progress.phases],
        "validation": validation,
    }


def confident_mistakes(job: Job, predictions: Predictions) -> list[dict[str, Any]]:
    """With thumbnails, so that a report needs nothing but the run folder."""
    dataset, members = job.dataset, job.dataset.splits[VALIDATION]
    wrong = np.flatnonzero(predictions.classes != dataset.labels[members])
    mistakes = []
    for position in sorted(wrong, key=lambda at: -predictions.confidences[at])[:_MISTAKES_KEPT]:
        image = Image.fromarray(dataset.images.read(members[[position]])[0].numpy())
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        sample = dataset.samples[members[position]]
        mistakes.append(
            {
                "name": sample.name,
                "label": sample.label,
                "predicted": dataset.classes[predictions.classes[position]],
                "confidence": float(predictions.confidences[position]),
                "thumbnail": base64.b64encode(jpeg.getvalue()).decode(),
            }
        )
    return mistakes
