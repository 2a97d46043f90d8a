"""Labels as JSON objects, among them Label Studio's tasks and answers."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from finetune_app.config import DataConfig
from finetune_app.data.labels.table import Table, TableError, columns_of

_parse = partial(json.loads, parse_int=str, parse_float=str, parse_constant=str)
# Label Studio's kinds of answer about a whole image.
_ANSWERS = ("choices", "number", "rating")


def read_records(text: str, config: DataConfig) -> Table:
    """JSON lines, or one JSON list of the same objects. Their places stand for lines."""
    floats: set[str] = set()

    def keep_float(cell: str) -> str:
        floats.add(cell)
        return cell

    if not text.lstrip().startswith("["):  # no string holds a line break, so these lie between
        text = "[" + re.sub(r"}(?=[ \t]*[\r\n]\s*{)", "},", text) + "]"
    try:
        records = _parse(text, parse_float=keep_float)
    except (ValueError, RecursionError) as error:
        raise TableError(f"it is no list of JSON objects, nor one on each line: {error}.") from None
    rows, declared = [], dict[str, Any]()
    for line, record in enumerate(records, 1):
        try:
            is_task = {"data", "annotations"} <= record.keys()
            for answers in _annotations(record) if is_task else [{}]:
                rows.append((line, (record["data"] if is_task else record) | answers))
                declared |= answers
        except (AttributeError, KeyError, TypeError):
            raise TableError(f"item {line} is no row of labels, nor Label Studio's.") from None
    header = list(dict.fromkeys(key for _, row in rows for key in row))
    if len(header) > max(1000, 2 * min((len(row) for _, row in rows), default=0)):
        raise TableError("its objects do not have the same keys.")
    cells = [(line, [_cell(row.get(key)) for key in header]) for line, row in rows]
    columns = [replace(c, is_declared=c.name in declared) for c in columns_of(header, cells)]
    return Table(columns, config, typed_numbers=floats)


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """What each annotator answered about the whole image. The parts of a region have an `x`."""
    results = (each["result"] for each in task["annotations"] if not each.get("was_cancelled"))
    return [
        {r["from_name"]: r["value"] for r in own if r["type"] in _ANSWERS and "x" not in r["value"]}
        for own in results
    ]


def unwrapped(cell: str) -> str:
    """Label Studio's CSV holds an answer as JSON: `{"choices": ["a", "b"]}`."""
    if cell.startswith(('{"', '[{"')):
        with suppress(ValueError, RecursionError):
            return _cell(_parse(cell))
    return cell


def _cell(value: Any) -> str:
    answer = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(answer, dict) and len(answer) == 1 and next(iter(answer)) in _ANSWERS:
        [value] = answer.values()
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)
