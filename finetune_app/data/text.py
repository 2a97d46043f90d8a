"""What one cell says: a number as people write it, yes or no, or that nobody knows."""

import math
import re
import unicodedata

# Names and labels as they look, whichever way a system or a tool has spelled them.


# Colour codes, control and zero-width characters, and joiners, which count only inside the words
# of other scripts and in emoji.
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]"
    r"|(?<![^\0-\u04ff])[\u200c\u200d]+|[\u200c\u200d]+(?![^\0-\u04ff])"
)


def normalized(name: str) -> str:
    """macOS spells accented letters in two code points, and other systems in one."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Without what takes no room, and with single plain spaces."""
    if not text.isprintable():
        text = _INVISIBLE.sub("", text)
    return " ".join(normalized(text).split())


def spelling(label: str) -> str:
    """pandas writes 1 as 1.0 once its column has had a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", visible(label) or label)


# What one cell says: a number as people write it, yes or no, or that nobody knows.


# How R, pandas, spreadsheets and people write that nobody knows.
_UNKNOWN_NAMES = {
    *("", "na", "n/a", "n.a.", "<na>", "nan", "null", "?"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!"),
}
# These say so only in place of a flag or a number.
_UNKNOWN = {*_UNKNOWN_NAMES, "none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."}
_FLAG_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "t", "✓", "wahr", "vrai"), 1),
    **dict.fromkeys(("false", "no", "n", "f", "falsch", "faux"), 0),
}
_WITH_UNIT = re.compile(
    r"([+-]?)([$€£¥]?) ?([+-]?[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][+-]?\d+)?)"
    r" ?(%|[$€£¥]|°?[^\W\d]{0,6})"
)


def _written_with(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{2,3}})*[{grouping}' ]\d{{3}})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


DECIMAL_MARKS = {"point": _written_with(".", ","), "comma": _written_with(",", ".")}


def is_unknown(cell: str) -> bool:
    return cell.lower() in _UNKNOWN


def is_unknown_name(cell: str) -> bool:
    return cell.lower() in _UNKNOWN_NAMES


def number_and_unit(cell: str) -> tuple[str, str] | None:
    text = unicodedata.normalize("NFKC", visible(cell)).translate({0x2212: "-", 0x2019: "'"})
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    return (match[1] + match[3], match[2] + match[4]) if match else None


def number(cell: str, mark: str) -> float | None:
    digits, _ = number_and_unit(cell) or ("", "")
    grouping = "[,' ]" if mark == "point" else "[.' ]"
    is_number = DECIMAL_MARKS[mark].fullmatch(digits)
    return float(re.sub(grouping, "", digits).replace(",", ".")) if is_number else None


def bare_number(cell: str) -> float | None:
    """The cell's value under either decimal mark, if it holds a number and nothing else."""
    _, unit = number_and_unit(cell) or ("", "")
    values = (number(cell, mark) for mark in DECIMAL_MARKS if not unit)
    return next((value for value in values if value is not None), None)


def flag(cell: str) -> float | None:
    return math.nan if is_unknown(cell) else _FLAG_WORDS.get(cell.lower(), bare_number(cell))


def is_flag(cell: str) -> bool:
    return is_unknown(cell) or flag(cell) in (0, 1, -1)
