"""The table of a run's data, as training and `plan` show it."""

import numpy as np

from finetune_app.core import terminal
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS

_MOST_ROWS, _RAREST_SHOWN = 40, 10


def show_data(dataset: Dataset) -> None:
    splits = [split for split in SPLITS if len(dataset.splits[split])]
    targets = [dataset.targets[dataset.splits[split]] for split in splits]
    count, numbers = len(dataset.classes), dataset.source.labels.numbers
    counts = list(map(dataset.counts, splits))
    order, what = np.arange(count)[:_MOST_ROWS], "Target" if numbers.any() else "Class"
    if count > _MOST_ROWS and not numbers.all():  # a whole table would scroll everything else away
        order, what = np.argsort(counts[0], kind="stable")[:_RAREST_SHOWN], "Rarest classes"
    cells = [
        [_span(t[:, i]) for t in targets] if numbers[i] else [str(int(own[i])) for own in counts]
        for i in order
    ]
    rows = [[dataset.classes[i], *found] for i, found in zip(order.tolist(), cells, strict=True)]
    total = "images" if numbers.any() else f"all {count} classes"
    rows.append([total, *(str(len(t)) for t in targets)])
    terminal.show_table([what, *(split.capitalize() for split in splits)], rows)
    if dataset.images.streams:
        terminal.say("The decoded images do not fit the cache, so they stream from their files.")


def _span(values: np.ndarray) -> str:
    known = values[~np.isnan(values)]
    return f"{known.min():.4g} to {known.max():.4g}" if len(known) else "unknown"
