"""A column of yes and no for each label, in which some cells may be unknown."""

import numpy as np

from finetune_app.data.labels.numbers import bare_number
from finetune_app.data.labels.table import Column, TableError, is_unknown

_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "t", "✓", "wahr", "vrai"), 1),
    **dict.fromkeys(("false", "no", "n", "f", "falsch", "faux"), 0),
}


def _flag(cell: str) -> float | None:
    return np.nan if is_unknown(cell) else _WORDS.get(cell.lower(), bare_number(cell))


def is_flag(cell: str) -> bool:
    return is_unknown(cell) or _flag(cell) in (0, 1, -1)


def read_flags(columns: list[Column], empty: str) -> np.ndarray:
    """(rows, columns) of 1, 0 and NaN for unknown. `empty` is `data.empty_labels`.

    Left to itself, an empty cell means what the file has no other mark for: no, or else unknown.
    """
    for column in columns:
        problem = "where 0 or 1 is expected. Correct it, or name the columns in data.label_column."
        column.refuse(lambda cell: not is_flag(cell), problem)
    flags = np.stack([column.map(_flag, np.float32) for column in columns], 1)
    filled = np.stack([column.map(bool, bool) for column in columns], 1)
    gaps = ~filled & filled.any(1, keepdims=True)
    # CelebA writes -1 for no. Beside another mark for no, as in CheXpert, it means unsure.
    flags[flags == -1] = np.nan if 0 in flags or (empty == "none" and gaps.any()) else 0
    noes, has_unknown = np.count_nonzero(flags == 0), np.isnan(flags[filled]).any()
    if empty == "auto" and noes and not has_unknown:
        if gaps.sum() > noes:
            raise TableError(
                f"{noes} flags say no and {gaps.sum()} are empty, the first on line "
                f"{columns[0].lines[gaps.any(1).argmax()]}. Set data.empty_labels=none if that "
                "means no, or data.empty_labels=unlabelled if nobody knows."
            )
    elif empty != "unlabelled":
        flags[gaps] = 0
    if has_unknown and 0 not in flags:
        raise TableError("its flags never say no, so NA could mean no or unknown. Write 0 for no.")
    return flags
