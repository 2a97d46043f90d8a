"""`finetune-app suggest`: choose the images that are most worth a label.

The choice is greedy facility location on the embeddings, with each image weighted by the model's
uncertainty about it. Without any uncertainty it picks much as k-means does, but the most useful
first.
"""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from finetune_app.auto.search import entries
from finetune_app.core import hardware, terminal
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, counted
from finetune_app.core.world import World
from finetune_app.data.images.choose_preprocessing import choose_bands, choose_preprocessing
from finetune_app.data.images.decode import decode_with_sketch, upright
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.data.labels.readers import LIKELIEST, reason
from finetune_app.data.sources.archives import is_archive
from finetune_app.data.sources.folders import list_images, unlabelled_source
from finetune_app.data.store import content_digest
from finetune_app.extras.labelling.page import THUMBNAIL_SIDE, Field, Item, fields_of, guesses_of
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.extras.suggest.pool import (
    DistinctImages,
    Pool,
    embed_images,
    images_of_run,
    labelled_images,
    likeliest_classes,
    read_pool,
    run_data_config,
)
from finetune_app.extras.suggest.sheet import sheet_of, write_suggestions
from finetune_app.inference.predictor import Predictor
from finetune_app.models.build import build_backbone
from finetune_app.tasks.registry import new_task
from finetune_app.tracking.wording import names_text

# Of more labelled images than this, a sample is embedded.
_MAX_LABELLED = 5000
# Above this uncertainty, a suggestion's reason is "in doubt" and not "typical".
_UNCERTAIN_ABOVE = 0.5
_DEFAULT_COUNT = 50
_TRIES_FOR_A_CLASS = 5  # its likeliest images may be copies of labelled ones
_MAX_CLASSES_NAMED = 30

# Every pair of candidates is compared, so a larger pool is sampled: this many, or a few a pick.
_MIN_CANDIDATES = 8000
_CANDIDATES_PER_PICK = 3
_DIMENSIONS = 128
_ROWS_AT_ONCE = 64
# The weight of an image that the model is certain of.
_BASE_WEIGHT = 0.05
# The similarity at a cosine of 0.2, which unrelated images seldom reach.
_MIN_SIMILARITY = 0.2


def suggest(
    predictor: Predictor,
    model: Path | None,
    inputs: Sequence[Path],
    labelled: Sequence[Path],
    count: int | None,
    output: Path,
) -> int:
    """Write a CSV to fill in and a page to label in. Returns how many images cannot be read.

    `model` is the predictor's folder, or None for a backbone that was not trained.
    """
    if archive := next(filter(is_archive, inputs), None):
        raise UserError(f"Unpack {archive} first: the labels will name each image's file.")
    task = predictor.task
    count = count or max(_DEFAULT_COUNT, len(task.classes) if predictor.has_class_names else 0)
    width = predictor.embeddings(predictor.blank).shape[1]
    data = run_data_config(model)
    labelled_files = images_of_run(model, data) + labelled_images(labelled, task)
    labelled_paths = {os.path.abspath(path) for path in labelled_files}

    shuffled = np.random.default_rng(0).permutation(sorted(labelled_paths))
    sample = [Path(path) for path in shuffled[:_MAX_LABELLED]]
    labelled_pool = embed_images(predictor, sample, len(sample), width)
    distinct = DistinctImages(predictor.preprocessing, capacity=_MAX_LABELLED + count)
    for name in labelled_pool.paths:
        distinct.add(Path(name), read_file(Path(name)))

    def note_label(path: Path, _is_learned: bool, is_labelled: bool) -> None:
        if is_labelled:  # the model knows its images under any name
            labelled_paths.add(os.path.abspath(path))

    pool, unreadable = read_pool(predictor, inputs, width, note_label)
    has_label = np.array([os.path.abspath(path) in labelled_paths for path in pool.paths], bool)
    labelled_embeddings = np.concatenate(
        [labelled_pool.embeddings, pool.embeddings[has_label][:_MAX_LABELLED]]
    )
    candidates = pool.without(has_label)

    picks = _pick(predictor, candidates, labelled_embeddings, distinct, count, bool(model))
    if not picks:
        raise UserError(
            "Found no image that can be read and has no label yet, nor a copy with one."
        )
    fields = fields_of(task) if model else [Field("label", "class")]
    if data.group_column:
        fields.append(Field(data.group_column, "class"))
    if model and predictor.has_class_names:
        next_step = _how_to_update(model, output)
    else:
        next_step = _how_to_train(output, data, has_labels=bool(model or labelled))
    items = _with_guesses(predictor, picks) if model else picks
    write_suggestions(output, items, fields, f"Save the CSV over {output}, then {next_step}")

    unchecked = sum(not pick.thumbnail for pick in picks)
    if unchecked:
        terminal.say(
            f"Warning: {unchecked} of the images cannot be read from here, so they may be copies "
            "or have labels. Run this in the folder where `embed` ran.",
            stderr=True,
        )
    if len(picks) < count:
        terminal.say(f"Only {counted(len(picks), 'different image', 'have')} no label yet.")
    terminal.say(
        f"Wrote {output} and {sheet_of(output)}, with {len(picks):,} of "
        f"{len(candidates.paths):,} images.\n"
        f"Next: label them in the page and save over the CSV, or fill in its "
        f"{', '.join(field.name for field in fields)} cells, then {next_step}"
    )
    return unreadable


def untrained(config: Config, inputs: Sequence[Path], batch_size: int, precision: str) -> Predictor:
    """A pretrained backbone that sees all of each image, under a head that is certain of nothing.

    Its bands and its range of values are those that training would choose for the inputs.
    """
    task = new_task("single_label", ["0", "1"])
    task.scale = np.zeros_like(task.scale)
    sources = [list_images(path) for path in inputs if path.suffix.lower() != ".npz"]
    images = unlabelled_source(
        [str(source.path(index)) for source in sources for index in range(len(source))]
    )
    bands = choose_bands(images, config, World())
    config = config.with_values({"data.bands": bands, "data.fit": "squash"})
    model_config, _ = entries(config)[0]
    cache = Path(config.cache.dir).expanduser()
    backbone = build_backbone(model_config, task.classes, None, cache, bands=bands or ())
    preprocessing = choose_preprocessing(images, backbone.preprocessing, config, World())
    module = backbone.module.eval().to(hardware.inference_device())
    return Predictor(module, task, preprocessing, batch_size=batch_size, precision=precision)


def _pick(
    predictor: Predictor,
    candidates: Pool,
    labelled_embeddings: np.ndarray,
    distinct: DistinctImages,
    count: int,
    is_trained: bool,
) -> list[Item]:
    """The most useful candidates that are no copies of a labelled image, or of an earlier pick."""
    picks: dict[int, Item] = {}

    def try_to_add(row: int, why: str) -> bool:
        path = Path(os.path.abspath(candidates.paths[row]))
        picture = None if row in picks else _thumbnail_if_new(predictor, path, distinct)
        if picture is not None:
            picks[row] = Item(path, why, picture)
        return picture is not None

    if predictor.has_class_names:
        unfound = []
        for name, rows in _rows_by_class(predictor, candidates, labelled_embeddings).items():
            if len(picks) == count or not any(try_to_add(row, LIKELIEST) for row in rows):
                unfound.append(name)
        _say_unfound(unfound, is_full=len(picks) == count)

    covering = np.concatenate([labelled_embeddings, candidates.embeddings[list(picks)]])
    ranked = most_useful(candidates.embeddings, candidates.uncertainty, covering, count)
    while len(picks) < count and (best := next(ranked, None)):
        row, similar_images = best
        is_uncertain = is_trained and bool(candidates.uncertainty[row] > _UNCERTAIN_ABOVE)
        try_to_add(row, reason(is_uncertain, similar_images))
    return list(picks.values())


def _thumbnail_if_new(predictor: Predictor, path: Path, distinct: DistinctImages) -> str | None:
    preprocessing = predictor.preprocessing
    try:
        content = read_file(path)  # one with a stored embedding has not been checked yet
        _, sketch = decode_with_sketch(content, preprocessing)
        _, is_labelled = predictor.seen_images.role(content_digest(content), sketch)
        if is_labelled or not distinct.add(path, content):
            return None
        return thumbnail(upright(content, preprocessing), THUMBNAIL_SIDE)
    except UnreadableImage:  # its stored embedding is all that there is
        return ""


def _rows_by_class(
    predictor: Predictor, candidates: Pool, labelled_embeddings: np.ndarray
) -> dict[str, list[int]]:
    """For each class that no labelled image seems to show, the candidates that most surely do."""
    covered, _ = likeliest_classes(predictor, labelled_embeddings)
    guesses, confidence = likeliest_classes(predictor, candidates.embeddings)
    order = np.argsort(-confidence, kind="stable")
    return {
        name: order[guesses[order] == index][:_TRIES_FOR_A_CLASS].tolist()
        for index, name in enumerate(predictor.task.classes)
        if index not in covered
    }


def _say_unfound(classes: list[str], is_full: bool) -> None:
    if not classes:
        return
    advice = "There may be none. Else describe them in other words, or label some yourself."
    if is_full:
        advice = "Raise --count."
    names = names_text(classes, _MAX_CLASSES_NAMED)
    terminal.say(f"Warning: found no image for {names}. {advice}", stderr=True)


def _with_guesses(predictor: Predictor, picks: list[Item]) -> list[Item]:
    task = predictor.task
    guessed = []
    for pick, logits in predictor.rows(predictor.logits, picks, lambda pick: read_file(pick.path)):
        if isinstance(logits, UnreadableImage):
            guessed.append(pick)
        else:
            values = task.values(logits[None])[0]
            guesses = guesses_of(task, values)
            guessed.append(replace(pick, guess=task.describe(values), guesses=guesses))
    return guessed


def _how_to_update(model: Path, output: Path) -> str:
    """An update keeps the names, and finds the labels of earlier rounds by itself."""
    overrides = [
        "+experiment=update",
        f"model.weights={model}",
        "data=csv",
        f"data.labels={output}",
    ]
    return f"run: finetune-app train {shlex.join(overrides)}"


def _how_to_train(output: Path, data: DataConfig, has_labels: bool) -> str:
    if not has_labels:
        overrides = ["+experiment=auto", "data=csv", f"data.labels={output}", "data.folds=5"]
        return f"run: finetune-app train {shlex.join(overrides)} run.minutes=5"
    value = str(output)
    if data.more_label_files:  # the key takes every round's file, or the earlier ones would be lost
        files = [*data.more_label_files, str(output)]
        value = json.dumps(files, ensure_ascii=False, separators=(",", ":"))
    return f"train as before, with a new run.dir and {shlex.quote(f'data.more_labels={value}')}"


def most_useful(
    pool: np.ndarray, uncertainty: np.ndarray, labelled: np.ndarray, count: int
) -> Iterator[tuple[int, float]]:
    """Rows of `pool`, by how much of it each covers that no labelled or earlier one does.

    `pool` and `labelled` have an embedding in each row. Each row comes with the number of images
    that it stands for. They go on past `count`, as the caller may turn some down.
    """
    if not len(pool):
        return
    sample_size = max(_MIN_CANDIDATES, _CANDIDATES_PER_PICK * count)
    rows, weights = _priority_sample(uncertainty + _BASE_WEIGHT, sample_size)
    images_per_row = weights / torch.tensor(uncertainty[rows] + _BASE_WEIGHT).float()
    directions = _directions(torch.from_numpy(np.concatenate([pool[rows], labelled])).float())
    points = directions[: len(rows)]

    def similarity(others: torch.Tensor) -> torch.Tensor:
        """exp(2 * (cosine - 1)), to each of the points."""
        return (others @ points.T).sub_(1).mul_(2).exp_()

    # For each point, its similarity to the nearest image that is labelled or picked.
    coverage = torch.zeros(len(rows))
    for start in range(len(rows), len(directions), _ROWS_AT_ONCE):
        labelled_points = directions[start : start + _ROWS_AT_ONCE]
        coverage = coverage.maximum(similarity(labelled_points).amax(0))

    # Lazy greedy: a gain can only shrink, so an old one is a bound, and few are computed again.
    gains = torch.full([len(rows)], torch.inf)  # -1 once picked
    for _ in rows:
        is_stale = gains >= 0
        best = int(gains.argmax())
        while is_stale[best]:
            batch_size = min(_ROWS_AT_ONCE, int(is_stale.sum()))
            batch = gains.where(is_stale, -1).topk(batch_size).indices
            gains[batch] = similarity(points[batch]).sub_(coverage).relu_() @ weights
            is_stale[batch] = False
            best = int(gains.argmax())
        to_best = similarity(points[best])
        is_newly_covered = to_best > coverage.clamp(min=_MIN_SIMILARITY)
        yield int(rows[best]), float(images_per_row[is_newly_covered].sum())
        coverage = coverage.maximum(to_best)
        gains[best] = -1


def _priority_sample(weights: np.ndarray, count: int) -> tuple[np.ndarray, torch.Tensor]:
    """Up to `count` rows, and new weights with which they stand for all."""
    priorities = weights / np.random.default_rng(0).uniform(1e-12, 1, len(weights))
    order = np.argsort(-priorities)
    rows = np.sort(order[:count])
    threshold = priorities[order[count:]].max(initial=0)
    return rows, torch.tensor(np.maximum(weights[rows], threshold)).float()


def _directions(embeddings: torch.Tensor) -> torch.Tensor:
    """Unit vectors in the principal axes, half whitened so that no one axis decides alone."""
    centred = functional.normalize(embeddings)
    centred -= centred.mean(0)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        left, singular_values, _ = torch.svd_lowrank(centred, min(_DIMENSIONS, *centred.shape))
    return functional.normalize(left * singular_values.sqrt())
