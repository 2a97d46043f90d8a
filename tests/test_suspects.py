"""Wrong labels and near-duplicates, planted in small sets of tinted pictures."""

import csv
import json

import pytest
from support.planted import planted_set

QUICK = "thaw.phases=[{thaw:[head],steps:2}]"


def _rows(run):
    with (run.path / "suspects.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_planted_labels_come_first_and_copies_are_named(runs, task):
    data = planted_set(runs.folder / "photos", task)
    run = runs.train("run", *data, QUICK, "+model.width=12", report=True)
    rows = _rows(run)
    assert {row["path"] for row in rows[:4]} == {f"{number}.png" for number in range(4)}
    assert {row["split"] for row in rows[:4]} == {"train"}
    assert all(row["label"] != row["suggested"] for row in rows[:4])
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    copies = {row["path"]: row["duplicate_of"] for row in rows if row["duplicate_of"]}
    assert copies == {"mirrored.png": "51.png"}
    assert any("smaller.jpg (50.png)" in event["message"] for event in run.events("warning"))

    review = json.loads((run.path / "review.json").read_text())
    assert review["notes"] == []
    page = (run.path / "report.html").read_text("utf-8")
    pictures = [review["suspects"][0]["thumbnail"], review["duplicates"][0][1]["thumbnail"]]
    pictures += [review["heat_maps"][0], review["training_views"][0]["views"][1]]
    assert all(picture in page for picture in pictures)


def test_two_ranks_find_the_same_suspects(runs, two_ranks):
    data = planted_set(runs.folder / "photos", "single_label")
    one, two = (
        runs.train(name, *data, QUICK, on=on, report=True)
        for name, on in (("one", None), ("two", two_ranks))
    )
    assert [row["path"] for row in _rows(two)[:4]] == [row["path"] for row in _rows(one)[:4]] != []


def _trip(*_):
    raise RuntimeError("it tripped")


@pytest.mark.parametrize(
    "part",
    ["training.best_model.BestModel.pretrained_features", "extras.review.gallery.heat_of_mistakes"],
)
def test_a_failure_in_the_review_does_not_fail_the_run(runs, two_ranks, part):
    run = runs.train(
        "run", QUICK, on=two_ranks, patches=[(f"finetune_app.{part}", _trip)], report=True
    )
    assert run.summary["status"] == "finished"
    assert "failed: it tripped" in (run.path / "report.html").read_text("utf-8")
