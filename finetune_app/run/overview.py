"""The table of a run's data, as training and `plan` show it."""

import numpy as np

from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS
from finetune_app.runtime import terminal

_MOST_ROWS, _RAREST_SHOWN = 40, 10


def show_data(dataset: Dataset, label_kind: str) -> None:
    splits = [split for split in SPLITS if len(dataset.splits[split])]
    targets = [dataset.targets[dataset.splits[split]] for split in splits]
    count = len(dataset.classes)
    if label_kind == "numbers":
        order, what = np.arange(min(count, _MOST_ROWS)), "Target"
        cells = [[_span(t[:, i]) for t in targets] for i in order]
    else:
        counts = list(map(dataset.counts, splits))
        order, what = np.arange(count), "Class"
        if count > _MOST_ROWS:  # a whole table would scroll everything else away
            order, what = np.argsort(counts[0], kind="stable")[:_RAREST_SHOWN], "Rarest classes"
        cells = [[str(int(column[i])) for column in counts] for i in order]
    rows = [[dataset.classes[i], *found] for i, found in zip(order.tolist(), cells, strict=True)]
    total = "images" if label_kind == "numbers" else f"all {count} classes"
    rows.append([total, *(str(len(t)) for t in targets)])
    terminal.show_table([what, *(split.capitalize() for split in splits)], rows)
    if dataset.images.streams:
        terminal.say("The decoded images do not fit the cache, so they stream from their files.")


def _span(values: np.ndarray) -> str:
    known = values[~np.isnan(values)]
    return f"{known.min():.4g} to {known.max():.4g}" if len(known) else "unknown"
