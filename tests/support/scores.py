"""Scores from bare arrays."""

import numpy as np

from finetune_app.tasks.predictions import Predictions, judged_scores


def judged(task, reduced, targets, groups=None):
    rows = np.arange(len(targets))
    groups = rows if groups is None else groups
    return judged_scores(task, Predictions(rows, targets, groups, reduced=reduced))
