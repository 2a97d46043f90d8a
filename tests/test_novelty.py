"""Novelty: its scale on held-out images, what it catches, and what the commands say about it."""

import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score
from support.commands import command
from support.photos import TINTS, make_photos, picture
from support.runs import Runs

from finetune_app import embed, evaluate, load_model, predict
from finetune_app.models.novelty import Novelty, Observed

HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
ORDINARY = [picture([9, number], number % 3) for number in range(400)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("novelty")
    make_photos(folder / "photos", dict.fromkeys(TINTS, 100))
    words = HEAD, "data.validation_fraction=0.5", "train.refit=true"
    return Runs(folder, folder / "photos").train("run", *words)


def _novelty(run, images):
    return np.array([answer["novelty"] for answer in predict(load_model(run.path), images)])


def _blurred(image):
    return image.filter(ImageFilter.GaussianBlur(2))


def test_after_a_refit_ordinary_images_spread_evenly_and_raise_no_warning(trained, capsys):
    assert trained.summary["refit"]
    model, batches = load_model(trained.path), (ORDINARY[n::20] for n in range(20))
    answers = [answer for batch in batches for answer in predict(model, batch)]
    novelty = np.array([answer["novelty"] for answer in answers])
    assert [answer["unfamiliar"] for answer in answers] == list(novelty > 0.95)
    assert 0.02 < (novelty > 0.95).mean() < 0.1
    assert 0.4 < np.median(novelty) < 0.6
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [_blurred, lambda image: (np.asarray(image) * [1, 1, 0.4]).astype(np.uint8)]
)
def test_blur_and_a_colour_cast_raise_one_warning(trained, change, capsys):
    flagged = (_novelty(trained, map(change, ORDINARY[:30])) > 0.95).sum()
    assert flagged > 25
    [line] = capsys.readouterr().err.splitlines()
    assert f"{flagged} of 30 images" in line


def test_one_odd_image_is_flagged_without_a_warning(trained, tmp_path):
    _blurred(ORDINARY[0]).save(tmp_path / "odd.png")
    output = command("predict", trained.path, tmp_path)
    [row] = csv.DictReader(io.StringIO(output.out))
    assert (row["novelty"], row["unfamiliar"], output.err) == ("1.0", "true", "")


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
def test_two_ranks_and_a_resume_scale_on_the_model_that_ships(runs, two_ranks, engine):
    words = f"engine={engine}", "cache.trunk=true"
    runs.train("run", *words, "run.max_steps=5", on=two_ranks)
    run = runs.train("run", *words, on=two_ranks)
    # Each held-out image gets its own rank, or by rounding the next one.
    ranks = np.sort(_novelty(run, runs.photos / "val")) * 13
    np.testing.assert_allclose(ranks, np.arange(13) + 0.5, atol=0.501)
    alone = runs.train("alone", "cache.trunk=true")
    np.testing.assert_allclose(
        *(np.load(own.path / "model/seen.npz")["novelty_held_out"] for own in (run, alone)),
        atol=0.02,
    )


def test_far_features_and_a_doubtful_head_each_count():
    random = torch.Generator().manual_seed(0)
    classes = 3 * torch.randn(5, 32, generator=random)

    def seen(centres, margin=8.0):
        features = centres.repeat(50, 1) + torch.randn(50 * len(centres), 32, generator=random)
        logits, pixels = torch.randn(2, len(features), 4, generator=random)
        return Observed(logits + torch.tensor([margin, 0, 0, 0]), features, pixels)

    novelty = Novelty.fit(*seen(classes[:4])[1:], seen(classes[:4]), "fc", 1.0)
    usual = novelty(seen(classes[:4]))
    for odd in (seen(classes[4:]), seen(classes[:1], margin=0)):
        assert roc_auc_score([0] * 200 + [1] * 50, torch.cat([usual, novelty(odd)])) > 0.95


def test_evaluate_scores_the_familiar_apart_and_hands_over_the_doubtful(trained, tmp_path):
    make_photos(tmp_path, dict.fromkeys(TINTS, 20), seed=3)
    paths = sorted(tmp_path.rglob("*.png"))
    for path in paths[::4]:
        _blurred(Image.open(path)).save(path)
    answers = predict(load_model(trained.path), paths)
    for answer, path in zip(answers, paths, strict=True):
        answer["right"] = answer["label"] == path.parent.name
    output = command("evaluate", trained.path, tmp_path)
    scores = json.loads(output.out)
    assert "of 60 images" in output.err

    def expected(rows):
        return pytest.approx([len(rows), np.mean([row["right"] for row in rows])])

    for key in ("familiar", "unfamiliar"):
        rows = [answer for answer in answers if answer["unfamiliar"] == (key == "unfamiliar")]
        assert [scores[key]["samples"], scores[key]["accuracy"]] == expected(rows)
    nothing, *rows = scores["hand_over"]
    assert (nothing["share"], nothing["accuracy"]) == (0, scores["accuracy"])
    for row in rows:
        kept = [a for a in answers if not a["unfamiliar"] and a["confidence"] >= row["confidence"]]
        assert [row["samples"], row["accuracy"]] == expected(kept)
        assert row["share"] == pytest.approx(1 - len(kept) / 60, abs=1e-6)
    assert rows[0]["samples"] == scores["familiar"]["samples"] <= 45
    assert rows[-1]["share"] == 0.5


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_other_tasks_have_novelty_too(runs, task):
    paths = sorted(runs.photos.rglob("*.png"))
    label = {"multi_label": str, "regression": TINTS.get}[task]
    rows = [f"{path.relative_to(runs.photos)},{label(path.parent.name)}" for path in paths]
    (labels := runs.folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    run = runs.train("run", HEAD, "data=csv", f"data.labels={labels}", f"task={task}")
    assert _novelty(run, map(_blurred, ORDINARY[:5])).min() == 1
    assert _novelty(run, ORDINARY[:40]).mean() < 0.75
    curve = evaluate(load_model(run.path), labels, root=runs.photos, split="validation")
    limits = [row["novelty"] for row in curve["hand_over"]]
    assert limits == sorted(limits, reverse=True) != limits[::-1]
    for _ in range(2):  # the second replaces the first
        command("predict", run.path, paths[0], "--output", runs.folder / "found.csv")


def test_threads_may_share_a_model(trained):
    model = load_model(trained.path)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: predict(model, image), ORDINARY[:60]))
        rows = list(pool.map(lambda image: embed(model, image)[0], ORDINARY[:60]))
    np.testing.assert_allclose(rows, embed(model, ORDINARY[:60]), atol=1e-4)
    assert found == [predict(model, image) for image in ORDINARY[:60]]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_model_leaves_the_fields_empty(version, tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored" / version, tmp_path / "stored")
    asked = stored / "run/model", stored / "photos/val"
    rows = list(csv.DictReader(io.StringIO(command("predict", *asked).out)))
    assert [(row["novelty"], row["unfamiliar"]) for row in rows] == [("", "")] * 4
    scores = json.loads(command("evaluate", *asked).out)
    assert [scores[key] for key in ("familiar", "unfamiliar", "hand_over")] == [None] * 3
