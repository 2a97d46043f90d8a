"""`data.folds`: honest predictions for every image, and then one model from them all."""

import csv
import json
import signal
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import accuracy_score, r2_score
from support.datasets import load_folder
from support.photos import make_photos, picture
from support.planted import planted_set
from support.runs import Run, assert_same_weights
from support.trunk import TrunkLog
from support.wandb_server import offline_records, offline_rows

from finetune_app import load_model, predict
from finetune_app.auto.search import SearchResult
from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.core.errors import UserError
from finetune_app.data.split import deal
from finetune_app.models.stages import Stage
from finetune_app.run.folds import CrossValidation, path_to_best
from finetune_app.training.planner import Decision
from finetune_app.training.schedule import Best, PhaseRecord, Progress, Schedule

FOLDS = "data.folds=3"
HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
FIXED = "thaw.phases=[{thaw:[head],steps:2},{thaw:[all],steps:8}]"
STEERED = (
    "thaw.phases=[{thaw:[head],solve:true,steps:1},{thaw:[layer3],steps:6,patience:1},"
    "{thaw:[all],steps:3,restore_best:true}]"
)


def _rows(run, name="out_of_fold.csv"):
    with (run.path / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _logits(run, fold):
    return np.load(run.path / f"folds/{fold}/predictions.npz")["logits"]


@given(st.lists(st.integers(0, 4), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_each_class_and_the_whole_are_dealt_evenly(labels, count, seed):
    labels = np.array(labels)
    folds = deal(labels, np.arange(len(labels)), count, seed)
    for rows in (labels >= 0, *(labels == label for label in set(labels))):
        assert np.ptp(np.bincount(folds[rows], minlength=count)) <= 1


def test_groups_and_near_copies_share_a_fold_and_test_images_have_none(tmp_path):
    root = tmp_path / "photos"
    random = np.random.default_rng(0)
    for number in range(48):
        folder = root / ("test" if number >= 44 else "train") / ("red" if number % 2 else "blue")
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 255, (6, 6, 3), np.uint8)).resize((48, 48))
        image.save(folder / f"p{number // 4}_{number}.png")
        if number < 44 and number % 8 == 0:
            image.resize((40, 40)).save(folder / f"q{number}_{number}.jpg", quality=92)
    for options in ({}, {"group_pattern": r"([pq]\d+)_"}):
        dataset = load_folder(root, folds=4, **options)
        folds = {dataset.name(i): fold for i, fold in enumerate(dataset.folds.tolist())}
        assert {name.startswith("test/") == (fold == 0) for name, fold in folds.items()} == {True}
        by_stem = {name.split("/")[-1].split(".")[0]: fold for name, fold in folds.items()}
        assert all(by_stem[f"q{n}_{n}"] == by_stem[f"p{n // 4}_{n}"] for n in range(0, 44, 8))
        assert np.ptp(np.bincount(dataset.folds)[1:]) <= (5 if options else 2)
    assert all(len({by_stem[f"p{p}_{4 * p + n}"] for n in range(4)}) == 1 for p in range(11))
    with pytest.raises(UserError, match=r"data\.folds=12 is too many for 11 group"):
        load_folder(root, folds=12, **options)


def test_a_frozen_trunk_sees_each_image_once_and_the_results_are_of_all_of_them(runs):
    log = TrunkLog(runs.folder / "trunk.txt")
    patches = [log.patch]
    run = runs.train("run", FOLDS, HEAD, patches=patches, report=True)
    assert log.images().total() == 61
    runs.train("steps", FOLDS, "thaw.phases=[{thaw:[head],epochs:2}]", patches=patches)
    assert log.images().total() == 61 * 2  # one augmented view more

    rows, pooled = _rows(run), run.summary["cross_validation"]
    files = sorted(str(path.relative_to(runs.photos)) for path in runs.photos.rglob("*.png"))
    assert sorted(row["path"] for row in rows) == files
    assert ",".join(rows[0]) == "path,fold,truth,label,confidence,novelty,unfamiliar"
    assert all(row["truth"] == row["path"].split("/")[1] for row in rows)
    for scores in (pooled, *pooled["folds"]):
        own = [row for row in rows if int(row["fold"]) == scores.get("fold", int(row["fold"]))]
        truth, answers = ([row[key] for row in own] for key in ("truth", "label"))
        assert (scores["accuracy"], scores["samples"]) == (accuracy_score(truth, answers), len(own))
    assert pooled["accuracy"] > 0.6
    assert run.summary["train_samples"] == run.summary["calibration"]["samples"] == 61
    assert len(np.load(run.path / "model/seen.npz")["novelty_held_out"]) == 61
    wrong = {row["path"]: row["label"] for row in rows if row["label"] != row["truth"]}
    assert {row["path"]: row["suggested"] for row in _rows(run, "suspects.csv")} == wrong
    page = (run.path / "report.html").read_text()
    assert f">{pooled['accuracy']:.1%}</b> <span>out-of-fold accuracy" in page
    assert "<h2>Folds</h2>" in page
    assert "failed" not in page
    assert "learned from all 3 folds" in (run.path / "model/README.md").read_text()

    # Without folds, a head that is fitted again on its held-out images has also seen them all.
    flat = runs.folder / "flat"
    make_photos(flat, {"blue": 20, "green": 16, "red": 12}, seed=0)
    make_photos(flat, {"blue": 5, "green": 4, "red": 4}, seed=1)
    weights = "train.class_weights=null"
    plain = runs.train("plain", HEAD, f"data.root={flat}", "train.refit=true", weights)
    assert_same_weights(run.best_weights(), plain.best_weights(), 1e-2)


def test_new_images_are_as_novel_as_the_folds_were(runs):
    root = make_photos(runs.folder / "photos", {"red": 60, "blue": 60})
    model = load_model(runs.train("run", FOLDS, HEAD, f"data.root={root}").path)
    new = predict(model, [picture([5, number], number % 2 * 2) for number in range(200)])
    assert 0.4 < np.mean([row["novelty"] for row in new]) < 0.6
    assert predict(model, [Image.new("RGB", (24, 20), "yellow")])[0]["unfamiliar"]


def _in_turn(source, members, *_):
    return np.isin(np.arange(len(source)), members) * (np.arange(len(source)) % 3 + 1)


def _with_other_labels_in_fold_1(runs, labels, others, *words):
    """Two runs, of which the second has `others` as the labels of fold 1."""
    paths, found = sorted(runs.photos.rglob("*.png")), []
    for name in ("true", "changed"):
        with (file := runs.folder / f"{name}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([("file", "label"), *zip(paths, labels, strict=True)])
        data = "data=csv", f"data.labels={file}", "data.split_column=none", "optim.lr=0.05"
        patches = [("finetune_app.data.dataset.assign_folds", _in_turn)]
        found.append(run := runs.train(name, FOLDS, *data, *words, patches=patches))
        labels = np.where([row["fold"] == "1" for row in _rows(run)], others, labels)
    return found


@pytest.mark.parametrize("phases", [FIXED, STEERED])
def test_no_label_of_a_fold_reaches_its_model(runs, phases):
    labels = [path.parent.name for path in sorted(runs.photos.rglob("*.png"))]
    words = phases, "train.class_weights=balanced", "train.select=accuracy"
    found = _with_other_labels_in_fold_1(runs, labels, "red", *words)
    assert np.array_equal(*(_logits(run, 1) for run in found))
    assert not np.array_equal(*(_logits(run, 2) for run in found))


def test_a_folds_measurements_do_not_set_the_scale_of_its_model(runs):
    levels = np.arange(61.0)
    found = _with_other_labels_in_fold_1(runs, levels, levels + 500, FIXED, "task=regression")
    first, second = ([float(r["label"]) for r in _rows(run) if r["fold"] == "1"] for run in found)
    np.testing.assert_allclose(first, second, atol=1e-3)
    assert 0 < np.mean(second) < 61


def test_a_fold_may_hold_the_only_other_value(runs):
    one_high = np.arange(61) == 0
    _, run = _with_other_labels_in_fold_1(runs, one_high * 1.0, 2.0, HEAD, "task=regression")
    assert run.summary["cross_validation"]["samples"] == 61


def _search(_request, _config, source, *_):
    """Notes which images it may read."""
    evidence = [{"path": source.name(i)} for i in np.flatnonzero(source.splits == 0)]
    return SearchResult({"data.image_size": 24}, [Decision("Which model?", "24", "", evidence)], [])


def _stopping_before(fold):
    train = CrossValidation._train

    def stopping(self, number, recorder):
        if number == fold:
            raise KeyboardInterrupt
        return train(self, number, recorder)

    return "finetune_app.run.folds.CrossValidation._train", stopping


def test_one_search_chooses_for_every_fold_and_the_shipped_model(runs):
    words = FOLDS, HEAD, "data.image_size=null", "search.image_sizes=[16,24]"
    search = "finetune_app.run.plan.search_model"
    with pytest.raises(KeyboardInterrupt):
        runs.train("run", *words, patches=[(search, _search), _stopping_before(2)])
    run = runs.train("run", *words, patches=[(search, None)])

    assert len(run.events("decision")[0]["evidence"]) == 61
    alone = runs.train("alone", FOLDS, HEAD, "data.image_size=24")
    assert all(np.array_equal(_logits(run, fold), _logits(alone, fold)) for fold in (1, 2, 3))
    assert_same_weights(run.best_weights(), alone.best_weights())


def _epochs(run):
    """Of the model that counts, for each fold and for the shipped one."""
    steps = [fold["step"] for fold in run.summary["cross_validation"]["folds"]]
    return [step / 41 for step in steps] + [run.summary["steps"] / 61]


def test_all_models_take_the_steps_that_the_first_fold_had_time_for(runs):
    endless = "thaw.phases=[{thaw:[all],steps:1000000}]", "train.validate_every_epochs=1000"
    with pytest.raises(KeyboardInterrupt):
        runs.train("run", FOLDS, *endless, "run.minutes=0.3", patches=[_stopping_before(2)])
    run = runs.train("run", FOLDS, *endless, "run.minutes=60")
    assert _epochs(run) == pytest.approx([_epochs(run)[0]] * 4, rel=0.05)
    assert 10 < run.summary["steps"] < 1000000


def test_all_folds_start_again_on_a_shorter_plan_if_the_time_is_gone(runs):
    words = FOLDS, "thaw.phases=[{thaw:[head],steps:2},{thaw:[all],steps:400}]"
    with pytest.raises(KeyboardInterrupt):
        runs.train("run", *words, "run.minutes=30", patches=[_stopping_before(3)])
    run = runs.train("run", *words, "run.minutes=0.001")
    assert any("start again" in event["message"] for event in run.events("warning"))
    steps = [fold["step"] for fold in run.summary["cross_validation"]["folds"]]
    assert max(*steps, run.summary["steps"]) <= 3
    assert (run.summary["steps_left"], len(set(steps))) == (0, 1)


@pytest.mark.parametrize("steps", [5, 6, 7])
def test_a_cut_phase_gets_its_fitted_head_wherever_it_ends(runs, steps):
    """An epoch of the shipped model, or of a fold, may end on the very step of the cut."""
    phases = "thaw.phases=[{thaw:[head],steps:50,lr_scale:0,refit_head:true}]"
    run = runs.train("run", FOLDS, phases, f"run.max_steps={steps}")
    fitted = runs.train("fitted", FOLDS, HEAD)
    assert_same_weights(run.best_weights(), fitted.best_weights(), 1e-3)
    assert [row["label"] for row in _rows(run)] == [row["label"] for row in _rows(fitted)]


def test_later_folds_repeat_what_scores_chose_for_the_first(runs):
    run = runs.train("run", FOLDS, STEERED)
    second, third = (Run(run.path / "folds" / number) for number in "23")
    stages = [[event["stages"] for event in own.events("phase")] for own in (second, third, run)]
    assert stages[0] == stages[1] == stages[2]
    assert second.summary["step"] == second.summary["steps"] == third.summary["steps"]


def test_the_shipped_model_skips_what_a_fold_undid():
    stages = [Stage(name, (name,), {f"{name}.weight": 1}) for name in ("stem", "top", "head")]
    configs = [
        PhaseConfig(thaw=["head"], steps=50, patience=2),
        PhaseConfig(thaw=["top"], steps=20, restore_best=True),
        PhaseConfig(thaw=["stem"], steps=20, restore_best=True),
        PhaseConfig(thaw=["all"], steps=20),
    ]
    schedule = Schedule(ThawConfig(), configs, {"_target_": "torch.optim.SGD", "lr": 1}, stages)
    progress = Progress(
        90, [PhaseRecord("", first, [], 1) for first in (0, 30, 50, 70)], Best(58, 1, 1)
    )
    history = [{"event": "phase", "from_step": step} for step in (0, 10, 10, 70)]
    phases = path_to_best(schedule, progress, history, 1.5)
    assert [(phase.steps, phase.lr_scale) for phase in phases] == [(15, 1), (1, 0), (12, 1)]
    assert not any(phase.patience or phase.restore_best for phase in phases)


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_the_other_tasks_under_the_planner_and_a_budget(runs, task):
    words = *planted_set(runs.folder / "photos", task), "thaw.planner=auto", "run.minutes=1"
    patches = [("finetune_app.auto.planner._MAX_GROWTH", 0)]
    run = runs.train("run", FOLDS, HEAD, *words, patches=patches, report=task == "regression")
    rows, pooled = _rows(run), run.summary["cross_validation"]
    assert len(rows) == pooled["samples"] == 132
    assert pooled["beats_guessing"]
    assert run.events("decision")[0]["question"] == "How does the shipped model train?"
    if task == "regression":
        truth, answers = ([float(row[key]) for row in rows] for key in ("truth", "label"))
        assert pooled["r2"] == pytest.approx(r2_score(truth, answers), abs=1e-4)


@pytest.mark.parametrize(
    "engine",
    ["fsdp1", *(pytest.param(e, marks=pytest.mark.slow) for e in ("single", "ddp", "fsdp2"))],
)
def test_a_kill_resumes_in_its_fold_and_changes_no_bit(runs, two_ranks, engine):
    words = "data.folds=2", "model._target_=support.nets.Eventful", "+model.batchnorm=true"
    words += FIXED, f"engine={engine}", "checkpoint.every_steps=3"
    ranks, on = (1, None) if engine == "single" else (2, two_ranks)
    whole = runs.train("whole", *words, on=on)
    run, launch = Run(runs.folder / "run"), partial(runs.launch, "run", *words, ranks=ranks)
    assert -signal.SIGKILL in launch(environment={"ACCIDENT": "SIGKILL:18"})
    with pytest.raises(UserError, match=r"optim\.lr: was 0\.01"):
        runs.train("run", *words, "optim.lr=0.5")
    with pytest.raises(UserError, match="which all folds must share"):
        runs.train("run", *words, "run.max_steps=7")
    assert launch(environment={"ACCIDENT": "SIGTERM:9"}) == [128 + signal.SIGTERM] * ranks
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 5)
    runs.train("run", *words, on=on)

    first, second = (Run(run.path / "folds" / number) for number in "12")
    assert [len(first.events("start")), second.events("resume")[0]["step"]] == [1, 6]
    assert _rows(run) == _rows(whole)
    assert_same_weights(run.best_weights(), whole.best_weights())
    assert not list(run.path.glob("folds/*/checkpoints"))


def test_the_folds_and_the_shipped_model_are_one_group(runs):
    assert runs.launch("run", "data.folds=2", HEAD, "tracker=wandb") == [0]
    found = {}
    for folder in (runs.folder / "run").rglob("offline-run-*"):
        opening = next(record.run for record in offline_records(folder) if record.HasField("run"))
        found[opening.display_name] = opening.run_group, offline_rows(folder)[-1]["best/accuracy"]
        assert str(folder) in runs.output
    pooled = Run(runs.folder / "run").summary["cross_validation"]
    group = f"run-{json.loads((runs.folder / 'run/run.json').read_text())['id'][:6]}"
    each = {f"run fold {own['fold']}": (group, own["accuracy"]) for own in pooled["folds"]}
    assert found == each | {"run": (group, pooled["accuracy"])}
