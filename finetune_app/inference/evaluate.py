"""`finetune-app evaluate`: score a model on labelled class folders."""

from pathlib import Path
from typing import Any

from finetune_app.data.decode import UnreadableImage
from finetune_app.data.folder import list_folder
from finetune_app.inference.classify import classify
from finetune_app.models.model_folder import Classifier
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, listing
from finetune_app.tasks.metrics import score


def evaluate(
    classifier: Classifier, root: Path, skip_unreadable: bool, batch_size: int
) -> dict[str, Any]:
    found = list_folder(root)
    for warning in found.warnings:
        terminal.say(f"Warning: {warning}", stderr=True)
    if len({sample.split for sample in found.samples}) > 1:
        raise UserError(f"{root} holds several splits. Name the folder of the one to score.")
    numbers = {name: number for number, name in enumerate(classifier.classes)}
    if unknown := sorted({sample.label for sample in found.samples} - numbers.keys()):
        raise UserError(
            f"The model has no such classes:{listing(unknown)}\nIt knows:{listing(numbers)}"
        )

    paths = (root / sample.name for sample in found.samples)
    results = classify(classifier, paths, len(found.samples), batch_size)
    truth, predicted, unreadable = [], [], found.missing
    for sample, (_, result) in zip(found.samples, results, strict=True):
        if isinstance(result, UnreadableImage):
            unreadable.append(f"{sample.name}: {result}")
        else:
            truth.append(numbers[sample.label])
            predicted.append(int(result.argmax()))
    if unreadable:
        problem = f"{len(unreadable)} image(s) cannot be read:{listing(unreadable, 50)}"
        if not skip_unreadable:
            raise UserError(f"{problem}\nPass --skip-unreadable to score the rest.")
        terminal.say(f"Warning: {problem}", stderr=True)
    if not truth:
        raise UserError(f"Found no labelled images: {root} should hold a folder for each class.")
    return {"classes": classifier.classes, **score(truth, predicted, classifier.classes)}
