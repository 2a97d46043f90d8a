"""Several label columns in one list of outputs.

A column of classes has an output for each, named `COLUMN=CLASS`, and a column of numbers has one,
named `COLUMN`. So the names alone say which outputs belong together.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

_NAME = re.compile(r"((?:\\.|[^=\\])*)=?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Span:
    """One column's outputs."""

    outputs: slice
    classes: list[str]  # none for a number


def output_name(column: str, label: str = "") -> str:
    return re.sub(r"[=\\]", r"\\\g<0>", column) + (label and f"={label}")


def column_and_label(output: str) -> tuple[str, str]:
    [(column, label), *_] = _NAME.findall(output)
    return re.sub(r"\\(.)", r"\1", column), label


def spans(outputs: Sequence[str]) -> dict[str, Span]:
    """By column. A column's outputs must be neighbours."""
    found, start = {}, 0
    for column, pairs in groupby(map(column_and_label, outputs), key=lambda pair: pair[0]):
        labels = [label for _, label in pairs]
        found[column] = Span(slice(start, start := start + len(labels)), list(filter(None, labels)))
    return found


def by_column(outputs: Sequence[str]) -> list[str]:
    """The same outputs, with those of one column as neighbours."""
    order = list(dict.fromkeys(column_and_label(output)[0] for output in outputs))
    return sorted(outputs, key=lambda output: order.index(column_and_label(output)[0]))
