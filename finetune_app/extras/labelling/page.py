"""Write the page: one file with its images, its style and its script, that needs no server."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Literal

import numpy as np
from jinja2 import Environment, PackageLoader

from finetune_app.core.files import to_json, write_text
from finetune_app.data.labels.readers import GUESS, REASON
from finetune_app.tasks.output import Output, PredictOptions
from finetune_app.tasks.task import Task

THUMBNAIL_SIDE = 320

Cell = str | list[str] | None  # a class or a number as text, several labels, or nothing


@dataclass(frozen=True)
class Field:
    """A column of the CSV that the page saves."""

    name: str
    kind: Literal["class", "labels", "number"]
    classes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Item:
    """An image to label."""

    path: Path  # absolute, so that the CSV may be saved anywhere
    reason: str
    thumbnail: str  # empty if the image cannot be read
    guess: str = ""  # in words
    guesses: list[Cell] = field(default_factory=list)  # for each field that the model answers
    label: str = ""  # that it has now, where that is to be reviewed


def fields_of(task: Task) -> list[Field]:
    fields = []
    for output in task.outputs:
        if output.is_number:
            fields += [Field(name, "number") for name in output.classes]
        elif output.label_kind.are_lists:
            fields.append(Field("labels", "labels", output.classes))
        else:
            fields.append(Field(output.name or "label", "class", output.classes))
    return fields


def guesses_of(task: Task, values: np.ndarray) -> list[Cell]:
    """From an image's probabilities and numbers, a cell for each of `fields_of`."""
    return [cell for output in task.outputs for cell in _cells(output, values[output.span])]


def _cells(output: Output, values: np.ndarray) -> list[Cell]:
    if output.is_number:
        return [f"{value:.6g}" for value in values]
    answer = output.answerer(PredictOptions())(values)
    return [answer["labels"] if output.label_kind.are_lists else answer["label"]]


def write_page(
    path: Path, items: Sequence[Item], fields: Sequence[Field], table: str, mark: str, advice: str
) -> None:
    """`table` names the CSV that it saves, `mark` tells it from any other page, and `advice` says
    what to do with the CSV."""
    work = {
        "table": table,
        "fields": list(map(asdict, fields)),
        "last_columns": [REASON, GUESS],
        "items": [
            asdict(item) | {"path": str(item.path), "url": item.path.as_uri()} for item in items
        ],
    }
    # No name can end the script element without this character.
    content = to_json(work).replace("<", "\\u003c")
    script = files(__package__).joinpath("page.js").read_text("utf-8")
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True)
    page = templates.get_template("page.html").render(
        mark=mark,
        # The browser keeps the labels under this, so a page with other images never gets them.
        key=hashlib.sha256(content.encode()).hexdigest(),
        table=table,
        advice=advice,
        work=content,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(path, page)
