"""The CSV of `finetune-app suggest`, once somebody has typed labels into it."""

import re
from dataclasses import replace

from finetune_app.data.labels.headers import plain
from finetune_app.data.labels.table import Table

REASON, GUESS = "reason", "guess"
_REASON = re.compile(r"(in doubt|typical): like \d+ image\(s\)")


def reason(is_doubted: bool, images: float) -> str:
    return f"{'in doubt' if is_doubted else 'typical'}: like {max(1, round(images))} image(s)"


def without_guesses(table: Table) -> Table:
    """Its columns for labels, and how to read them. Any other table stays as it is.

    It is known by its reasons and not by its header, so that no edit can make the guess a label.
    """
    reasons = [at for at, column in enumerate(table.columns) if column.share(_REASON.match) > 0.5]
    if not reasons:
        return table
    guesses = [at for at, name in enumerate(table.header) if plain(name) == GUESS]
    dropped = {*reasons, *(guesses or [reasons[0] + 1])}
    table = replace(table, columns=[c for at, c in enumerate(table.columns) if at not in dropped])
    # The keys that name columns may be meant for the file of earlier labels.
    config = table.config
    own = config.label_column if all(map(table.named, config.label_columns)) else None
    split = config.split_column if table.named(config.split_column or "") else None
    config = replace(config, file_column=None, label_column=own, split_column=split)
    return replace(table, config=replace(config, empty_labels="unlabelled"))
