"""From a model and unlabelled images to the suggestions."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from finetune_app.auto.search import entries
from finetune_app.core import hardware, terminal
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.images.decode import UnreadableImage, decode_with_sketch, read_file, upright
from finetune_app.data.images.fitting import choose_bands, choose_preprocessing
from finetune_app.data.labels.kind import UNLABELLED
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.readers import reason
from finetune_app.data.samples import PackedNames, Source
from finetune_app.data.sources.folders import list_images
from finetune_app.data.store import content_digest
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.extras.suggest import pool
from finetune_app.extras.suggest import pool as known
from finetune_app.extras.suggest.sheet import Suggestion, sheet_of, write_suggestions
from finetune_app.inference.predict import Files, find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.models.build import build_backbone
from finetune_app.tasks.single_label import SingleLabel

# Order images by how much of a pool each stands for that no earlier one does.
#
# This is greedy facility location on the embeddings, with each image weighted by the model's doubt
# about it. Without any doubt it picks much as k-means does, but the most useful first.


_FEWEST_COMPARED, _DIMENSIONS, _AT_ONCE = 8000, 128, 64
_SURE = 0.05  # the weight of an image that the model does not doubt at all
_ALIKE = 0.2  # the likeness at a cosine of 0.2, which unrelated images seldom reach


def most_useful(
    pool: np.ndarray, doubt: np.ndarray, labelled: np.ndarray, count: int
) -> Iterator[tuple[int, float]]:
    """Rows of `pool`, each with the number of images that it stands for. They go on past `count`.

    `pool` and `labelled` have an embedding in each row.
    """
    if not len(pool):
        return
    rows, weights = _sample(doubt + _SURE, max(_FEWEST_COMPARED, 3 * count))
    images = weights / torch.tensor(doubt[rows] + _SURE).float()  # that each row was drawn for
    points = _directions(torch.from_numpy(np.concatenate([pool[rows], labelled])).float())
    points, known = points[: len(rows)], points[len(rows) :]

    def likeness(some: torch.Tensor) -> torch.Tensor:
        return (some @ points.T).sub_(1).mul_(2).exp_()

    covered = torch.zeros(len(rows))
    for some in known.split(_AT_ONCE) if len(known) else ():
        covered = covered.maximum(likeness(some).amax(0))
    # A gain can only shrink, so an old one is a bound, and few need to be measured again.
    gains = torch.full([len(rows)], torch.inf)
    for _ in rows:
        is_stale = gains >= 0
        while is_stale[best := int(gains.argmax())]:
            some = gains.where(is_stale, -1).topk(min(_AT_ONCE, int(is_stale.sum()))).indices
            gains[some] = likeness(points[some]).sub_(covered).relu_() @ weights
            is_stale[some] = False
        own = likeness(points[best])
        yield int(rows[best]), float(images[own > covered.clamp(min=_ALIKE)].sum())
        covered, gains[best] = covered.maximum(own), -1


def _sample(weights: np.ndarray, count: int) -> tuple[np.ndarray, torch.Tensor]:
    """Priority sampling: some rows, and weights with which they stand for all."""
    priorities = weights / np.random.default_rng(0).uniform(1e-12, 1, len(weights))
    order = np.argsort(-priorities)
    rows, least = np.sort(order[:count]), priorities[order[count:]].max(initial=0)
    return rows, torch.tensor(np.maximum(weights[rows], least)).float()


def _directions(embeddings: torch.Tensor) -> torch.Tensor:
    """Unit vectors in the main axes, half whitened so that one loud axis cannot decide alone."""
    units = functional.normalize(embeddings)
    units -= units.mean(0)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        left, spreads, _ = torch.svd_lowrank(units, min(_DIMENSIONS, *units.shape))
    return functional.normalize(left * spreads.sqrt())


# From a model and unlabelled images to the suggestions.


_MOST_LABELLED = 5000  # of more, a sample is embedded
_IN_DOUBT, _THUMBNAIL_SIDE = 0.5, 320


def untrained(config: Config, inputs: Sequence[Path], batch_size: int, precision: str) -> Predictor:
    """A pretrained backbone that sees all of each image, under a head that doubts everything.

    Its bands and its range of values are those that training would choose for the inputs.
    """
    task, scratch = SingleLabel(["0", "1"]), Path(config.cache.dir).expanduser()
    task.scale[:] = 0
    images = _as_one_source(inputs)
    bands = choose_bands(images, config, World())
    config = config.with_values({"data.bands": bands, "data.fit": "squash"})
    backbone = build_backbone(entries(config)[0][0], task.classes, None, scratch, bands=bands or ())
    preprocessing = choose_preprocessing(images, backbone.preprocessing, config, World())
    module = backbone.module.eval().to(hardware.inference_device())
    return Predictor(module, task, preprocessing, batch_size=batch_size, precision=precision)


def _as_one_source(inputs: Sequence[Path]) -> Source:
    listings = [list_images(path) for path in inputs if path.suffix.lower() != ".npz"]
    paths = (str(images.path(index)) for images in listings for index in range(len(images)))
    count = sum(map(len, listings))
    labels = OneClass([], np.full(count, UNLABELLED, np.int8))
    return Source(PackedNames(paths), np.zeros(count, np.int8), labels)


def suggest(
    predictor: Predictor,
    model: Path | None,
    inputs: Sequence[Path],
    labelled: Sequence[Path],
    count: int,
    output: Path,
) -> int:
    """`model` is the predictor's folder, if it was trained. Returns how many were unreadable."""
    task, preprocessing = predictor.task, predictor.preprocessing
    width, data = predictor.embeddings(predictor.blank).shape[1], known.data_of_run(model)
    earlier = known.images_of_run(model, data) + known.images_named(labelled, task)
    pictures = known.Pictures(preprocessing, _MOST_LABELLED + count)

    done = set(map(os.path.abspath, earlier))
    earlier = [Path(path) for path in np.random.default_rng(0).permutation(sorted(done))]
    del earlier[_MOST_LABELLED:]
    before = pool.embedded(predictor, Files(predictor, earlier, len(earlier)), width)
    for path in map(Path, before.paths):
        pictures.add(path, read_file(path))

    def note(path: Path, _: bool, is_labelled: bool) -> None:
        if is_labelled:
            done.add(os.path.abspath(path))

    found, unreadable = _pool(predictor, inputs, width, note)
    is_done = np.array([os.path.abspath(path) in done for path in found.paths], bool)
    covering = np.concatenate([before.embeddings, found.embeddings[is_done][:_MOST_LABELLED]])
    rows, picks, unchecked = np.flatnonzero(~is_done), list[Suggestion](), 0
    embeddings = found.embeddings[rows] if is_done.any() else found.embeddings
    for at, images in most_useful(embeddings, found.doubt[rows], covering, count):
        path, picture = Path(os.path.abspath(found.paths[rows[at]])), ""
        try:
            content = read_file(path)  # one with a stored embedding has not been checked yet
            sketch = decode_with_sketch(content, preprocessing)[1]
            _, is_labelled = predictor.seen_images.role(content_digest(content), sketch)
            if is_labelled or not pictures.add(path, content):
                continue
            picture = thumbnail(upright(content, preprocessing), _THUMBNAIL_SIDE)
        except UnreadableImage:  # its stored embedding is all that there is
            unchecked += 1
        is_doubted = bool(model and found.doubt[rows[at]] > _IN_DOUBT)
        picks.append(Suggestion(path, reason(is_doubted, images), "", picture))
        if len(picks) == count:
            break
    if not picks:
        raise UserError(
            "Found no image that can be read and has no label yet, nor a copy with one."
        )

    columns = [*task.headers, *filter(None, [data.group_column])]
    picks = _with_guesses(predictor, picks) if model else picks
    write_suggestions(output, picks, columns, task.classes if model else [])
    if unchecked:
        terminal.say(
            f"Warning: {unchecked} of the images cannot be read from here, so they may be copies "
            "or have labels. Run this in the folder where `embed` ran.",
            stderr=True,
        )
    if len(picks) < count:
        terminal.say(f"Only {len(picks)} different image(s) have no label yet.")
    how = _how_to_train(output, data, bool(model or labelled))
    terminal.say(
        f"Wrote {output} and {sheet_of(output)}, with {len(picks):,} of {len(rows):,} images.\n"
        f"Next: fill in its column(s) {', '.join(columns)}, then {how}"
    )
    return unreadable


def _how_to_train(output: Path, data: DataConfig, has_labels: bool) -> str:
    if not has_labels:
        words = "+experiment=auto", "data=csv", f"data.labels={output}", "data.folds=5"
        return f"run: finetune-app train {shlex.join(words)} run.minutes=5"
    # The key takes every round's file, so naming only the newest would lose the others.
    files = [*data.more_label_files, str(output)]
    value = json.dumps(files, ensure_ascii=False, separators=(",", ":")) if files[1:] else output
    return f"train as before, with a new run.dir and {shlex.quote(f'data.more_labels={value}')}"


def _pool(
    predictor: Predictor,
    inputs: Sequence[Path],
    width: int,
    on_seen: Callable[[Path, bool, bool], None],
) -> tuple[pool.Pool, int]:
    """Also the number of images that cannot be read."""
    stored = [path for path in inputs if path.suffix.lower() == ".npz" and path.is_file()]
    pools = [pool.stored(predictor, path, width) for path in stored]
    images = [path for path in inputs if path not in stored]
    files = Files(predictor, *find_images(images) if images else ([], 0), on_seen=on_seen)
    pools += [pool.embedded(predictor, files, width)] if images else []
    return pool.joined(pools), files.unreadable


def _with_guesses(predictor: Predictor, picks: list[Suggestion]) -> list[Suggestion]:
    task, guessed = predictor.task, []
    for pick, row in predictor.rows(predictor.logits, picks, lambda pick: read_file(pick.path)):
        guess = "" if isinstance(row, UnreadableImage) else task.describe(task.values(row[None])[0])
        guessed.append(replace(pick, guess=guess))
    return guessed
