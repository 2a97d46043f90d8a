"""Read a label file into a DataFrame: delimited text, a workbook, JSON or a Label Studio export.

Every cell is text, so that the class 007 stays as it is, and the index holds the line numbers.
`attrs` has what only the file's format can tell:

- `has_header`: if false, the columns are named 1, 2 and so on.
- `delimiter`: what set the cells apart.
- `typed_numbers`: the cells that were stored as floats.
- `declared`: the columns that the format says are labels.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune_app.core.config import DataConfig
from finetune_app.core.files import from_text
from finetune_app.data.labels.columns import EXTENSION, is_image_name
from finetune_app.data.labels.table import CellTest, Table, TableError, named, plain, usual
from finetune_app.data.samples import MAX_IMAGES, check_limit
from finetune_app.data.text import bare_number

if TYPE_CHECKING:
    import pandas as pd  # slow to import, and class folders do without it

MAX_BYTES = 4_000_000_000

# Columns in the CSV of `finetune-app suggest`.
REASON = "reason"
GUESS = "guess"
LIKELIEST = "the likeliest image of its guess"
SUSPECT = "its label is in doubt"
_REASON_CELL = re.compile(rf"(in doubt|typical): like \d+ image\(s\)|{LIKELIEST}|{SUSPECT}")

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DELIMITERS = "\t;,| "  # an earlier one wins a tie
# The start of a file that is searched for its delimiter and its header.
_HEAD_ROWS = 50
_HEAD_CHARACTERS = 1_000_000
_NAME_AT_LINE_START = re.compile(
    rf"^ *([^\"\s][^\"\r\n]{{0,4096}}?{EXTENSION})(?= |\r?$)", re.I | re.M
)

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Objects may differ in this many keys. With more, the keys are probably data and no header.
_MAX_SPARSE_KEYS = 1000
# Label Studio's kinds of answer about a whole image.
_ANSWER_TYPES = ("choices", "number", "rating")

_parse_json = partial(json.loads, parse_int=str, parse_float=str, parse_constant=str)

FindImages = Callable[[str], list[str]]  # those that a cell could mean


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read_label_file(
    path: Path, config: DataConfig, on_disk: Sequence[FindImages]
) -> "pd.DataFrame":
    """`on_disk` tell, from strict to loose, whether a cell is the id of an image."""
    check_limit(path.stat().st_size, MAX_BYTES, f"bytes in {path}")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        text, typed_numbers = _first_sheet(path)
    else:
        text = _decoded(path, config.encoding)
        typed_numbers = set()
    check_limit(max(text.count("\n"), text.count("\r")), MAX_IMAGES, f"lines in {path}")
    if not text.strip():
        raise TableError("it is empty.")
    if _JSON_START.match(text):
        return read_json(text)
    frame = _read_delimited(text, config, on_disk)
    frame.attrs["typed_numbers"] = typed_numbers
    return frame


def _first_sheet(path: Path) -> tuple[str, set[str]]:
    """As tab-separated text, and those of its cells that are stored as floats."""
    import pandas as pd
    from python_calamine import CalamineError

    try:
        sheet = pd.read_excel(path, engine="calamine", header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise TableError(f"it cannot be read as a workbook ({error}).") from None
    floats = {str(cell) for cell in sheet.to_numpy().flat if isinstance(cell, float)}
    return sheet.map(str).to_csv(sep="\t", header=False, index=False), floats


def _decoded(path: Path, encoding: str) -> str:
    """A byte-order mark outranks `encoding`."""
    content = path.read_bytes()
    detected = json.detect_encoding(content)
    try:
        text = content.decode(encoding if detected == "utf-8" else detected)
    except (UnicodeError, LookupError) as error:
        raise TableError(
            f"it cannot be read as {encoding} text ({error}). Save it as CSV UTF-8, or set "
            "data.encoding, such as cp1252."
        ) from None
    return text.removeprefix("\ufeff")


def _as_frame(header: list[str], lines: Sequence[_Line]) -> "pd.DataFrame":
    """Short rows are filled up with empty cells."""
    import pandas as pd

    if not lines:
        raise TableError("it has no rows with labels.")
    for line in lines:
        line.cells.extend([""] * (len(header) - len(line.cells)))
    # As objects, since pandas' string type cannot hold a file name that is no valid Unicode.
    return pd.DataFrame(
        [line.cells for line in lines],
        index=[line.number for line in lines],
        columns=pd.Index(header, dtype=object),
        dtype=object,
    )


# Delimited text. `pandas.read_csv` finds neither the header below a title nor a row's line number.


def _read_delimited(text: str, config: DataConfig, on_disk: Sequence[FindImages]) -> "pd.DataFrame":
    find = on_disk[0]
    heads = {delimiter: _head(text, delimiter, find) for delimiter in _DELIMITERS}
    is_image = _strictest_test_that_fits(heads, on_disk)
    delimiter = max(heads, key=lambda mark: _delimiter_score(mark, heads[mark], is_image))
    are_paths = [_is_whole_path(row[0], find) for row in heads["\t"] if delimiter == " "]
    if are_paths and all(are_paths):
        delimiter = "\t"  # a bare list of paths, with spaces in them

    start = 0
    has_header = False
    if config.header:
        start, has_header = _find_start(heads[delimiter], is_image, config)
    lines = list(islice(_lines(text, delimiter, find), start, None))
    if has_header:
        header = lines[0].cells
    elif (
        config.header
        and lines
        and (header := _header_in_comment(text, delimiter, lines[0], config))
    ):
        has_header = True
    else:
        width = max((len(line.cells) for line in lines), default=0)
        header = [str(number) for number in range(1, width + 1)]
    lines = [line for line in lines if line.cells != header]  # files that were joined repeat it
    if _lacks_first_name(header, lines, is_image):
        header = ["", *header]

    for line in lines:
        if len(line.cells) > len(header):
            raise TableError(
                f"line {line.number} has {len(line.cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that holds the separator."
            )
    frame = _as_frame(header, lines)
    frame.attrs.update(has_header=has_header, delimiter=delimiter)
    return frame


def _is_whole_path(line: str, find: FindImages) -> bool:
    """`3 photos/a.jpg` ends in an image's path too, but has a label before it."""
    return any(image.count(" ") >= line.count(" ") for image in find(line))


def _strictest_test_that_fits(
    heads: dict[str, list[list[str]]], on_disk: Sequence[FindImages]
) -> CellTest:
    """How this file names images: with an extension, or by an id that fits one on disk."""
    cells: set[str] = set()
    for head in heads.values():
        for row in head:
            if len(row) > 1:
                cells.update(row)
    for test in (is_image_name, *on_disk):
        if any(map(test, cells)):
            return test
    return is_image_name


def _delimiter_score(
    delimiter: str, head: list[list[str]], is_image: CellTest
) -> tuple[float, float]:
    """The rows that it splits into an image and more, and then all the rows that it splits."""
    split_rows = [row for row in head if len(row) > 1]
    image_rows = [row for row in split_rows if any(map(is_image, row))]
    weight = 0.5 if delimiter == " " else 1  # titles and cells hold spaces too
    return weight * len(image_rows), weight * len(split_rows)


def _find_start(head: list[list[str]], is_image: CellTest, config: DataConfig) -> tuple[int, bool]:
    """How many rows come before the table, and whether it starts with a header."""
    first_data_row = None
    for index, row in enumerate(head):
        # An id can be any word or number, also one in a header or in the count above it.
        may_be_title = _count_roles(row, config) or len(row) < 2
        test = is_image_name if may_be_title else is_image
        if any(map(test, row)):
            first_data_row = index
            break

    min_width = 2
    if first_data_row is not None:
        min_width = max(2, len(head[first_data_row]) - 1)
    ranks = {}
    for index, row in enumerate(head[:first_data_row]):
        # A header names columns, or is at least a whole row without numbers.
        roles = _count_roles(row, config)
        names_columns = roles and len(row) > 1
        is_all_words = len(row) >= min_width and all(bare_number(cell) is None for cell in row)
        if names_columns or is_all_words:
            # Of equals, the one nearest to the data wins, or without data the first.
            ranks[index] = (roles, -index if first_data_row is None else index)
    if ranks:
        return max(ranks, key=ranks.__getitem__), True
    return first_data_row or 0, False


def _count_roles(row: list[str], config: DataConfig) -> int:
    """How many of the file column and the label column this row names, as a header would."""
    configured = {"file": config.file_column, "label": next(iter(config.label_columns), None)}
    count = 0
    for role, name in configured.items():
        matches = named(row, name) if name else usual(row, role)
        if matches:
            count += 1
    return count


def _lacks_first_name(header: list[str], lines: list[_Line], is_image: CellTest) -> bool:
    """R and CelebA leave out the name of the first column, which holds files or row numbers."""
    if not lines or any(len(line.cells) != len(header) + 1 for line in lines):
        return False
    return all(is_image(lines[0].cells[index + 1]) for index in usual(header, "file"))


def _header_in_comment(text: str, delimiter: str, first: _Line, config: DataConfig) -> list[str]:
    """NumPy and others write the header behind a `#`. Empty if no comment above the rows is one."""
    for line in reversed(text[:_HEAD_CHARACTERS].splitlines()[: first.number - 1]):
        comment = line.strip().removeprefix("#").lstrip(" ")
        row = next(_lines(comment, delimiter, lambda _: []), _Line(0, [])).cells
        names_files = named(row, config.file_column) if config.file_column else usual(row, "file")
        has_numbers = any(bare_number(cell) is not None for cell in row)
        has_data = any(map(is_image_name, row)) or (has_numbers and not names_files)
        if delimiter == " ":  # any sentence has that many words now and then
            fits = bool(names_files) and len(row) == len(first.cells)
        else:
            fits = len(row) == len(first.cells) or bool(names_files and len(row) > len(first.cells))
        if fits and len(row) > 1 and not has_data:
            return row
    return []


def _is_comment(line: str, delimiter: str, find: FindImages) -> bool:
    """A file may be called #1.jpg, and a label in the first column #sunset."""
    if not line.lstrip(" ").startswith("#"):
        return False
    first, *others = (cell.strip(' "\r\n') for cell in line.split(delimiter))
    is_tag = not re.match(r"#(\s|#|$)", line.lstrip(" "))
    names_image = any(is_image_name(cell) or find(cell) for cell in others if cell)
    if delimiter == " " and (name := _NAME_AT_LINE_START.match(line)):
        first = name[1]
    is_file = any("#" in image for image in find(first))
    return not (is_file or (is_tag and names_image))


def _head(text: str, delimiter: str, find: FindImages) -> list[list[str]]:
    try:
        lines = islice(_lines(text[:_HEAD_CHARACTERS], delimiter, find), _HEAD_ROWS)
        return [line.cells for line in lines]
    except TableError:
        return []


def _lines(text: str, delimiter: str, find: FindImages) -> Iterator[_Line]:
    """The rows that hold anything, without comments and without empty cells at the end."""
    if delimiter == " ":
        text = text.replace("\t", " ")
    number = 1  # of the line on which the next row starts

    def without_comments() -> Iterator[str]:
        for line_number, line in enumerate(io.StringIO(text, newline=""), 1):
            if line_number == number and _is_comment(line, delimiter, find):
                yield "\n"
            elif delimiter == " ":  # a file's name may hold spaces, and ends at its extension
                yield _NAME_AT_LINE_START.sub(_quote_name, line)
            else:
                yield line

    reader = csv.reader(without_comments(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [_unwrap_answer(cell.replace("\0", "").strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {number} cannot be read: {error}. Is a quote left open?") from None


def _quote_name(match: re.Match[str]) -> str:
    """Two spaces in a row, or a number first, rather mean that other columns come before it."""
    if re.search(r"  |^[\d.,-]+ ", match[1]):
        return match[0]
    return f'"{match[1]}"'


# JSON, and Label Studio's tasks and answers


def read_json(text: str) -> "pd.DataFrame":
    """JSON lines, or one JSON list of the same objects. Their positions stand for line numbers."""
    floats: set[str] = set()

    def keep_float(cell: str) -> str:
        floats.add(cell)
        return cell

    if not text.lstrip().startswith("["):  # no string holds a line break, so these lie between
        text = "[" + re.sub(r"}(?=[ \t]*[\r\n]\s*{)", "},", text) + "]"
    try:
        items = _parse_json(text, parse_float=keep_float)
    except (ValueError, RecursionError) as error:
        raise TableError(f"it is no list of JSON objects, nor one on each line: {error}.") from None

    records: list[tuple[int, dict[str, Any]]] = []
    declared: set[str] = set()
    for number, item in enumerate(items, 1):
        try:
            if {"data", "annotations"} <= item.keys():  # a task of Label Studio
                for answers in _annotations(item):
                    records.append((number, item["data"] | answers))
                    declared.update(answers)
            else:
                records.append((number, item))
        except (AttributeError, KeyError, TypeError):
            raise TableError(f"item {number} is no row of labels, nor Label Studio's.") from None

    header = list(dict.fromkeys(key for _, record in records for key in record))
    min_keys = min((len(record) for _, record in records), default=0)
    if len(header) > max(_MAX_SPARSE_KEYS, 2 * min_keys):
        raise TableError("its objects do not have the same keys.")
    lines = []
    for number, record in records:
        lines.append(_Line(number, [_as_cell(record.get(key)) for key in header]))
    frame = _as_frame(header, lines)
    frame.attrs.update(typed_numbers=floats, declared=declared)
    return frame


def _annotations(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What each annotator answered about the whole image. The parts of a region have an `x`."""
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled"):
            continue
        answers = {}
        for result in annotation["result"]:
            if result["type"] in _ANSWER_TYPES and "x" not in result["value"]:
                answers[result["from_name"]] = result["value"]
        yield answers


def _unwrap_answer(cell: str) -> str:
    """Label Studio's CSV holds an answer as JSON: `{"choices": ["a", "b"]}`."""
    if cell.startswith(('{"', '[{"')):
        with suppress(ValueError, RecursionError):
            return _as_cell(_parse_json(cell))
    return cell


def _as_cell(value: Any) -> str:
    answer = _sole_item(value)
    if isinstance(answer, dict) and len(answer) == 1:
        [(answer_type, content)] = answer.items()
        if answer_type in _ANSWER_TYPES:
            value = _sole_item(content)
    if value is None:
        return ""
    if isinstance(value, str):
        return value.strip()
    return json.dumps(value, ensure_ascii=False)


def _sole_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


# The CSV of `finetune-app suggest`, once somebody has typed labels into it


def reason(is_doubted: bool, images: float) -> str:
    """A cell of the column REASON."""
    verdict = "in doubt" if is_doubted else "typical"
    return f"{verdict}: like {max(1, round(images))} image(s)"


def without_guesses(table: Table) -> Table:
    """A sheet of `suggest` without the model's guesses. Any other table stays as it is.

    It is known by its reasons and not by its header, so that no edit can make the guess a label.
    """
    reasons = [column for column in table.columns if column.share(_REASON_CELL.match) > 0.5]
    if not reasons:
        return table
    guesses = [column for column in table.columns if plain(column.name) == GUESS]
    if not guesses:  # renamed, and still beside the reasons
        after_reasons = table.columns.index(reasons[0]) + 1
        guesses = table.columns[after_reasons : after_reasons + 1]
    table = table.with_columns(
        replace(column, name=from_text(column.name), cells=list(map(from_text, column.cells)))
        for column in table.columns
        if column not in reasons + guesses
    )

    # The keys that name columns may be meant for the file of earlier labels.
    config = replace(table.config, file_column=None, empty_labels="unlabelled")
    if not all(map(table.named, config.label_columns)):
        config = replace(config, label_column=None)
    if not table.named(config.split_column or ""):
        config = replace(config, split_column=None)
    return replace(table, config=config)
