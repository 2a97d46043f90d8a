"""What a name or a cell says: its spelling, a number, yes or no, or that its value is unknown."""

import math
import re
import unicodedata

# Colour codes, control and zero-width characters, and joiners, which count only inside the words
# of other scripts and in emoji.
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]"
    r"|(?<![^\0-\u04ff])[\u200c\u200d]+|[\u200c\u200d]+(?![^\0-\u04ff])"
)

# How R, pandas, spreadsheets and people mark an unknown value.
_MISSING_MARKS = {"", "na", "n/a", "n.a.", "<na>", "nan", "null", "?"}
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#num!"}
_UNKNOWN_AMONG_NAMES = _MISSING_MARKS | _SPREADSHEET_ERRORS
# These could name a class, so they mean unknown only in place of a flag or a number.
_UNKNOWN_AMONG_VALUES = _UNKNOWN_AMONG_NAMES | {"none", "-", "--", "\u2013", "\u2014", "."}

_YES_WORDS = {"true", "yes", "y", "x", "t", "✓", "wahr", "vrai"}
_NO_WORDS = {"false", "no", "n", "f", "falsch", "faux"}

_MAX_NUMBER_LENGTH = 99
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}", "-'")
_NUMBER_WITH_UNIT = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[$€£¥]?) ?"
    r"(?P<digits>[+-]?[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][+-]?\d+)?)"
    r" ?(?P<unit>%|[$€£¥]|°?[^\W\d]{0,6})"
)


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    between = f"[{thousands_mark}' ]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{between}\d{{2,3}})*{between}\d{{3}})"
    mark = f"[{decimal_mark}]"
    return re.compile(rf"[+-]?(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?")


# By the values of data.decimal.
DECIMAL_MARKS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


def normalized(name: str) -> str:
    """With each accented letter as one code point. macOS writes two."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Without invisible characters, and with single plain spaces."""
    if not text.isprintable():
        text = _INVISIBLE.sub("", text)
    return " ".join(normalized(text).split())


def spelling(label: str) -> str:
    """The form in which labels are compared. pandas writes 1 as 1.0 in a column with gaps."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", visible(label) or label)


def is_unknown(cell: str) -> bool:
    """Whether it means unknown where a flag or a number is expected."""
    return cell.lower() in _UNKNOWN_AMONG_VALUES


def is_unknown_name(cell: str) -> bool:
    """Whether it means unknown where a class name is expected."""
    return cell.lower() in _UNKNOWN_AMONG_NAMES


def number_and_unit(cell: str) -> tuple[str, str] | None:
    """`-$1,200` gives `-1,200` and `$`. None if the cell looks like no number."""
    text = unicodedata.normalize("NFKC", visible(cell)).translate(_TYPOGRAPHIC_TO_ASCII)
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    match = _NUMBER_WITH_UNIT.fullmatch(text)
    if not match:
        return None
    return match["sign"] + match["digits"], match["currency"] + match["unit"]


def number(cell: str, mark: str) -> float | None:
    """The cell's value under this key of DECIMAL_MARKS, whatever its unit."""
    digits, _ = number_and_unit(cell) or ("", "")
    if not DECIMAL_MARKS[mark].fullmatch(digits):
        return None
    thousands_marks = "[,' ]" if mark == "point" else "[.' ]"
    return float(re.sub(thousands_marks, "", digits).replace(",", "."))


def bare_number(cell: str) -> float | None:
    """The cell's value under either decimal mark, if it holds a number and nothing else."""
    digits, unit = number_and_unit(cell) or ("", "")
    if unit or not digits:
        return None
    for mark in DECIMAL_MARKS:
        value = number(cell, mark)
        if value is not None:
            return value
    return None


def flag(cell: str) -> float | None:
    """1 for yes, 0 for no, NaN for unknown, any other number as it is, and None for other text."""
    if is_unknown(cell):
        return math.nan
    if cell.lower() in _YES_WORDS:
        return 1
    if cell.lower() in _NO_WORDS:
        return 0
    return bare_number(cell)


def is_flag(cell: str) -> bool:
    return is_unknown(cell) or flag(cell) in (0, 1, -1)
