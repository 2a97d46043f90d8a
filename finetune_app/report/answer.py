"""The report's opening: on what the score was measured, and what to do next."""

import shlex
from typing import NamedTuple

from finetune_app.core.errors import counted
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.report.runs import RunView
from finetune_app.tracking.wording import names_text

_MAX_CLASSES_NAMED = 10


class Step(NamedTuple):
    advice: str
    command: str = ""


def measured_on(run: RunView) -> str:
    summary = run.summary
    scores = run.scores
    count = scores["samples"]
    if summary.get(TEST):
        text = f"{counted(count, 'test image')}, which took no part in training or in any choice."
    elif "cross_validation" in summary:
        text = f"All {count:,} images, each scored by a model that was trained without it."
    else:
        text = (
            f"{counted(count, 'validation image')}. They also chose which model to keep, so the "
            "score is a little optimistic."
        )
        if summary.get("refit"):
            text += " After that, the shipped head was fitted once more with them added."
    if summary.get("distillation", {}).get("has_no_labels"):
        text += " None has a label: the score is agreement with the teacher, which may be wrong."
    if learned := scores.get("learned_before"):
        text += f" But an earlier model was trained on {learned:,} of them, so it is too high."
    if left_out := scores.get("left_out"):
        text += f" {counted(left_out, 'other image', 'are')} left out, as already seen in training."
    return text


def next_steps(run: RunView) -> list[Step]:
    """The most useful first. Each agrees with the section of the report that it comes from."""
    folder = shlex.quote(str(run.folder.path))
    model = shlex.quote(str(run.folder.model))
    if run.summary["status"] != "finished":
        return [Step("Continue the run.", f"finetune-app resume {folder}")]
    if not run.has_learned:
        return [
            Step("Check that the labels belong to their images. Some are shown below."),
            Step(
                "If what decides a label is small, try a larger data.image_size, or "
                "model.head_type=patches."
            ),
            Step("Add images. With few of them, a real gain over guessing may not show."),
        ]

    steps = []
    if missed := run.scores.get("never_right"):
        names = names_text(missed, _MAX_CLASSES_NAMED)
        steps.append(Step(f"Add images of what the model never gets right: {names}."))
    if run.review.get("suspects"):
        page = run.folder.suspects_page
        file = page if page.exists() else run.folder.suspects
        steps.append(Step(f"Check the doubtful labels in {file.name}, beside this page."))
    if run.learning_curve and run.learning_curve["helps"]:
        command = f"finetune-app suggest {model} UNLABELLED_PHOTOS"
        steps.append(Step("Label more images. This chooses the most useful:", command))
    if run.summary.get("out_of_time") and run.summary.get("steps_left"):
        command = f"finetune-app resume {folder} run.minutes=null"
        steps.append(Step("The time ran out before the schedule did. To finish it:", command))
    if not run.summary.get(TEST):
        is_scored = bool(run.summary.get(VALIDATION))
        advice = "Confirm the score on new images:" if is_scored else "Score it on new images:"
        steps.append(Step(advice, f"finetune-app evaluate {model} LABELLED_PHOTOS"))
    steps.append(Step("Use the model:", f"finetune-app predict {model} PHOTOS"))
    return steps
