"""`+experiment=update`: with the old images gone, and with them at hand."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from support.commands import command
from support.runs import assert_same_weights

from finetune_app import embed, evaluate, load_model, predict
from finetune_app.core.errors import UserError
from finetune_app.tasks.moments import Moments

HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
TINY = "model.name=test_resnet", "model.pretrained=false", "data.image_size=32"
COLOURS = {
    "red": (200, 60, 60),
    "green": (60, 200, 60),
    "blue": (60, 60, 200),
    "amber": (200, 200, 60),
    "cyan": (60, 200, 200),
}


def _picture(random, colour):
    pixels = (np.asarray(colour) + random.normal(0, 30, (6, 6, 3))).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8)).resize((32, 32), Image.Resampling.BICUBIC)


def _photos(root, names, count=20, seed=0):
    for name in names:
        random = np.random.default_rng([seed, list(COLOURS).index(name.lower())])
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            _picture(random, COLOURS[name.lower()]).save(root / name / f"{seed}-{number}.png")
    return root


@pytest.fixture
def first(train, tmp_path):
    old = _photos(tmp_path / "old", ["red", "green", "blue"])
    return train("v1", "+experiment=folder", *TINY, HEAD, f"data.root={old}", "train.refit=true")


def _shipped(run, *gone):
    """The model folder alone, as a user keeps it."""
    model = shutil.copytree(run.path / "model", run.path.with_name(f"{run.path.name}-model"))
    for folder in (run.path, *gone):
        shutil.rmtree(folder)
    return model


def _update(model, root):
    return "+experiment=update", f"model.weights={model}", f"data.root={root}"


@pytest.mark.parametrize("rows", [12, 40, 300])
@pytest.mark.parametrize("kind", ["classes", "numbers", "flags with gaps"])
def test_stand_ins_give_the_ridge_head_of_the_features_themselves(kind, rows):
    random = np.random.default_rng(rows)
    features = random.normal(size=(rows, 30)) @ random.normal(size=(30, 30)) + 5
    features[:, 3] = 0  # dead
    features[:, 4] = 7
    if kind == "classes":
        targets = random.choice([0, 1, 3], rows)
        desired = np.eye(4)[targets]
    else:
        desired = 1000 * features[:, :2] + random.normal(size=(rows, 2))
        desired = desired if kind == "numbers" else desired > np.median(desired, 0)
        targets = desired.astype(np.float32)
    if kind == "flags with gaps":
        targets[::3, 1] = np.nan
    stand_ins = Moments.of(torch.tensor(features).float(), targets).rows().numpy()

    expected = Ridge(10).fit(features, desired[:, 0])
    actual = Ridge(10).fit(stand_ins, desired[:, 0])
    assert np.linalg.norm(actual.coef_ - expected.coef_) < 0.02 * np.linalg.norm(expected.coef_)
    assert np.linalg.norm(stand_ins - features, axis=1).min() > 1  # no row is an image's


def test_their_size_does_not_grow_with_the_images():
    features = torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0))
    moments = Moments.of(features, np.arange(20_000) % 3)
    assert (moments.scatter_root.shape, moments.coefficients.shape) == ((16, 16), (3, 16))


def test_without_old_images_it_keeps_all_classes_and_does_so_again(first, train, tmp_path):
    model = _shipped(first, tmp_path / "old")
    body = {k: v for k, v in load_model(model).state_dict().items() if not k.startswith("fc.")}
    second = train("v2", *_update(model, _photos(tmp_path / "new", ["amber"])))
    assert second.summary["update"]["new_classes"] == ["amber"]
    model = _shipped(second, tmp_path / "new")
    third = train("v3", *_update(model, _photos(tmp_path / "newer", ["cyan", "Red"], seed=1)))

    updated = load_model(third.path)
    assert updated.classes == ["blue", "green", "red", "amber", "cyan"]
    assert_same_weights({name: updated.state_dict()[name] for name in body}, body)
    test = _photos(tmp_path / "test", COLOURS, seed=2)
    scores = evaluate(updated, test)
    assert min(row["recall"] for row in scores["per_class"].values()) >= 0.9
    assert scores["calibration_error"] < 0.15
    for name in COLOURS:
        answers = predict(updated, test / name)
        assert np.mean([answer["unfamiliar"] for answer in answers]) < 0.4, name

    summary = third.summary
    assert {name: row["samples"] for name, row in summary["validation"]["per_class"].items()} == {
        "blue": 4, "green": 4, "red": 8, "amber": 4, "cyan": 4
    }  # fmt: skip
    apart = summary["update"]["validation"]
    assert apart["unmeasured"] == []
    assert min(apart["old"]["recall"], apart["new"]["recall"]) > 0.7
    card = (third.path / "model/README.md").read_text()
    assert "This update of the model 'v2-model' keeps its 4 classes and adds cyan" in card
    assert str(tmp_path) not in card


def test_its_head_is_the_one_that_all_images_give(first, train, tmp_path):
    old = shutil.copytree(tmp_path / "old", tmp_path / "archive")
    new = _photos(tmp_path / "new", ["amber", "cyan"])
    run = train("v2", *_update(_shipped(first, tmp_path / "old"), new))
    model = load_model(run.path)

    files = sorted([*old.glob("*/*"), *new.glob("*/*")])
    features = embed(model, files).astype(float)
    spread = features.std(0, ddof=1)
    divisors = spread + 0.1 * spread.mean()
    divisors *= np.linalg.norm(spread / divisors)
    one_hot = np.eye(5)[[model.classes.index(file.parent.name) for file in files]]
    weight = model.fc.weight.detach().numpy().ravel()
    cosines = []
    for penalty in (100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.001):
        expected = (Ridge(penalty).fit(features / divisors, one_hot).coef_ / divisors).ravel()
        cosines.append(expected @ weight / np.linalg.norm(expected) / np.linalg.norm(weight))
    assert max(cosines) > 0.9995


def test_a_test_split_of_new_classes_does_not_pass_for_the_models_score(
    first, train, tmp_path, capsys
):
    _photos(tmp_path / "new/train", ["amber", "cyan"])
    _photos(tmp_path / "new/test", ["amber", "cyan"], count=5, seed=1)
    capsys.readouterr()
    run = train("v2", *_update(_shipped(first, tmp_path / "old"), tmp_path / "new"))
    assert run.summary["update"]["test"]["old"] == {}
    for text in (
        capsys.readouterr().out,
        (run.path / "report.html").read_text(),
        (run.path / "model/README.md").read_text(),
    ):
        assert "test (2 of 5 classes)" in text
        assert "No test image measures blue, green, red." in text
        assert "not measured" in text
        assert "cannot be learned" not in text
    assert not json.loads((run.path / "review.json").read_text())["notes"]


def _held_out(run):
    images = json.loads((run.path / "dataset.json").read_text())["images"]
    return {digest for split, _, digest in images.values() if split == "validation"}


@pytest.mark.parametrize("where", ["where the run left them", "in data.root"])
def test_with_old_images_it_thaws_and_held_out_images_stay_so(first, train, tmp_path, where):
    held_out = _held_out(first)
    new = _photos(tmp_path / "new", ["amber"])
    if where == "in data.root":
        shutil.copytree(tmp_path / "old", new, dirs_exist_ok=True)
    model = _shipped(first, *[tmp_path / "old"] * (where == "in data.root"))
    run = train("v2", *_update(model, new), "run.max_steps=4")
    assert run.summary["update"]["has_old_images"]
    assert run.summary["train_samples"] == 64
    assert len(run.summary["phases"]) == 2
    assert held_out < _held_out(run)
    assert run.summary["validation"]["learned_before"] == 0


def test_images_that_it_has_learned_do_not_count_twice(first, train, tmp_path):
    new = _photos(tmp_path / "new", ["amber"])
    shutil.copytree(tmp_path / "old/red", new / "red")
    model = _shipped(first, tmp_path / "old")
    run = train("v2", *_update(model, new))
    assert run.summary["train_samples"] == 16
    assert any("20 of these images are left out" in e["message"] for e in run.events("warning"))
    shutil.rmtree(new / "amber")
    with pytest.raises(UserError, match="all of these images already"):
        train("v3", *_update(model, new))


def _table(folder, columns, rows, seed):
    """Each row has a colour, and its cells."""
    folder.mkdir()
    random = np.random.default_rng(seed)
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", *columns])
        for number, (colour, *cells) in enumerate(rows):
            _picture(random, colour).save(folder / f"{number}.png")
            writer.writerow([f"{number}.png", *cells])
    return "data=csv", f"data.labels={folder / 'labels.csv'}"


def _rows(task, is_new, seed):
    random = np.random.default_rng(seed)
    if task == "multi_output":
        names = ["amber"] * 30 if is_new else ["red", "blue"] * 30
        levels = random.uniform(0.5, 1, len(names))
        rows = [(np.multiply(COLOURS[n], v), n, v) for n, v in zip(names, levels, strict=True)]
        return ["colour", "level"], rows
    flags = random.integers(2, size=(60, 3))
    values = flags if task == "multi_label" else random.uniform(0, 1, (60, 3))
    kept = slice(1, 3) if is_new else slice(0, 2)
    return ["r", "g", "b"][kept], [(60 + 140 * row, *row[kept]) for row in values]


@pytest.mark.parametrize(
    ("task", "classes"),
    [
        ("multi_label", ["g", "r", "b"]),
        ("regression", ["r", "g", "b"]),
        ("multi_output", ["colour=blue", "colour=red", "colour=amber", "level"]),
    ],
)
@pytest.mark.parametrize("has_old_images", [False, True])
def test_every_task_keeps_its_outputs(train, tmp_path, task, classes, has_old_images):
    old = _table(tmp_path / "old", *_rows(task, False, 0), seed=0)
    first = train("v1", "+experiment=folder", *TINY, HEAD, *old, f"task={task}")
    model = _shipped(first, *[tmp_path / "old"] * (not has_old_images))
    new = _table(tmp_path / "new", *_rows(task, True, 1), seed=1)
    run = train("v2", "+experiment=update", f"model.weights={model}", *new, "run.max_steps=1")
    assert run.summary["update"]["has_old_images"] == has_old_images
    assert run.summary["update"]["validation"]["unmeasured"] == []

    updated = load_model(run.path)
    assert updated.classes == classes
    for is_new in (False, True):
        _table(tmp_path / f"test-{is_new}", *_rows(task, is_new, 2), seed=2)
        scores = evaluate(updated, tmp_path / f"test-{is_new}/labels.csv")
        figures = [row["r2"] for row in scores.get("per_target", {}).values()]
        figures += [row["recall"] for row in scores.get("per_class", {}).values() if row["samples"]]
        assert min(figures) > 0.7, scores


def test_a_new_column_for_old_images_adds_to_their_labels(train, tmp_path):
    columns, rows = _rows("multi_label", False, 0)
    old = _table(tmp_path / "old", columns, rows, seed=0)
    first = train("v1", "+experiment=folder", *TINY, HEAD, *old, "task=multi_label")
    blues = [(colour, 1, int(colour[2] > 100)) for colour, *_ in rows]
    new = _table(tmp_path / "new", ["any", "b"], blues, seed=0)
    run = train("v2", "+experiment=update", f"model.weights={first.path}", *new, "run.max_steps=1")
    assert run.summary["train_samples"] == first.summary["train_samples"]
    assert run.summary["update"]["validation"]["unmeasured"] == []
    assert run.summary["classes"] == ["g", "r", "any", "b"]


def test_a_later_label_stays_unknown_for_images_that_were_listed_before_it(train, tmp_path):
    def listed(name, labels, seed):
        rows = [(COLOURS[label], json.dumps([label])) for label in labels * 8]
        return _table(tmp_path / name, ["labels"], rows, seed)

    words = *TINY, HEAD, *listed("0", ["red", "green"], 0), "task=multi_label"
    run = train("v0", "+experiment=folder", *words)
    for number, label in enumerate(["blue", "amber"], 1):
        words = f"model.weights={run.path}", *listed(str(number), [label, "red"], number)
        run = train(f"v{number}", "+experiment=update", *words, "run.max_steps=1")
    unknown = np.isnan(np.load(run.path / "model/features.npz")["train_targets"]).mean(0)
    assert run.summary["classes"] == ["green", "red", "blue", "amber"]
    assert unknown.tolist() == pytest.approx([0, 0, 1 / 3, 2 / 3], abs=0.1)


def test_the_new_images_are_grouped_as_the_old_were(train, tmp_path):
    old = _photos(tmp_path / "old", ["red", "green"])
    pattern = r"data.group_pattern='(\d)\.png'"
    first = train("v1", "+experiment=folder", *TINY, HEAD, f"data.root={old}", pattern)
    model = _shipped(first, old)
    run = train("v2", *_update(model, _photos(tmp_path / "new", ["blue", "amber"])))
    images = json.loads((run.path / "dataset.json").read_text())["images"]
    assert len({(name[-5], split) for name, (split, *_) in images.items()}) == 10

    for file in (tmp_path / "new").glob("*/*"):
        file.rename(file.with_stem(f"{file.stem}x"))
    run = train("v3", *_update(model, tmp_path / "new"))
    assert any("trained with groups" in event["message"] for event in run.events("warning"))


def test_one_class_that_is_mostly_gone_calls_for_the_stored_features(train, tmp_path):
    old = _photos(tmp_path / "old", ["red", "green"], count=50)
    _photos(old, ["blue"], count=10)
    first = train("v1", "+experiment=folder", *TINY, HEAD, f"data.root={old}")
    for file in sorted(old.glob("blue/*"))[1:]:
        file.unlink()
    run = train("v2", *_update(first.path, _photos(tmp_path / "new", ["amber"])))
    assert not run.summary["update"]["has_old_images"]


def test_two_ranks_under_fsdp_give_the_same_model(first, train, tmp_path, two_ranks):
    words = _update(_shipped(first, tmp_path / "old"), _photos(tmp_path / "new", ["amber"]))
    alone = train("alone", *words)
    for engine in ("fsdp1", "fsdp2"):
        sharded = train(engine, *words, f"engine={engine}", on=two_ranks)
        assert_same_weights(sharded.best_weights(), alone.best_weights(), 1e-2)
        loss = alone.summary["validation"]["loss"]
        assert sharded.summary["validation"]["loss"] == pytest.approx(loss, abs=1e-3)


def test_it_resumes_without_its_parent(first, train, tmp_path):
    model = _shipped(first, tmp_path / "old")
    words = _update(model, _photos(tmp_path / "new", ["amber"]))
    run = train("v2", *words)
    weights = {name: tensor.clone() for name, tensor in run.best_weights().items()}
    shutil.rmtree(model)
    (run.path / "summary.json").unlink()  # as after a kill
    assert_same_weights(train("v2", *words).best_weights(), weights, 1e-4)
    assert run.events("resume")
    train("v2", *words)  # which has finished


@pytest.mark.parametrize(
    "words",
    [
        ("data.folds=2", HEAD),
        ("thaw.phases=[{thaw:[all],steps:6}]", "model.head_type=depths"),
    ],
)
def test_a_model_from_folds_or_from_steps_can_be_updated(train, tmp_path, words):
    old = _photos(tmp_path / "old", ["red", "green"])
    first = train("v1", "+experiment=folder", *TINY, f"data.root={old}", *words)
    run = train("v2", *_update(_shipped(first, old), _photos(tmp_path / "new", ["blue"])))
    test = _photos(tmp_path / "test", ["red", "green", "blue"], seed=1)
    assert evaluate(load_model(run.path), test)["accuracy"] > 0.9


def test_a_patch_head_needs_its_old_images(train, tmp_path):
    old = _photos(tmp_path / "old", ["red", "green"], count=8)
    words = *TINY, HEAD, "model.head_type=patches", f"data.root={old}"
    first = train("v1", "+experiment=folder", *words)
    update = _update(first.path, _photos(tmp_path / "new", ["blue"], count=8))
    assert train("v2", *update, "run.max_steps=1").summary["classes"] == ["green", "red", "blue"]
    shutil.rmtree(old)
    with pytest.raises(UserError, match="only with its old images, and 16 of its 16"):
        train("v3", *update)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_an_earlier_releases_model_needs_its_old_images(train, tmp_path, version):
    stored = Path(__file__).parent / "stored" / version
    model = shutil.copytree(stored / "run/model", tmp_path / "model")
    new = _photos(tmp_path / "new", ["amber"], count=6)
    words = *_update(model, new), "run.max_steps=1"
    with pytest.raises(UserError, match="only with its old images"):
        train("without", *words)
    old = stored / "photos"
    shutil.copytree(old / "train" if (old / "train").is_dir() else old, new, dirs_exist_ok=True)
    assert train("with", *words).summary["classes"][-1] == "amber"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.image_size=48", "input_size must stay"),
        ("thaw=full", "can only fit its head"),
        ("data.folds=2", "data.folds needs the model's old images"),
        ("model.head_type=depths", "model.head_type needs the model's old images"),
        ("task=regression", "keeps the model's task"),
    ],
)
def test_what_stored_features_cannot_serve_is_refused(first, train, tmp_path, word, message):
    words = _update(_shipped(first, tmp_path / "old"), _photos(tmp_path / "new", ["amber"]))
    with pytest.raises(UserError, match=message):
        train("v2", *words, word)


def test_a_plan_shows_an_update(first, tmp_path):
    words = _update(_shipped(first, tmp_path / "old"), _photos(tmp_path / "new", ["amber"]))
    output = command("plan", *words, f"cache.dir={tmp_path / 'cache'}").out
    assert "stored features stand in" in output


def test_plain_weights_say_what_they_drop(first, train, tmp_path):
    new = _photos(tmp_path / "new", ["red", "amber"], seed=1)
    words = "+experiment=folder", HEAD, f"model.weights={first.path}", f"data.root={new}"
    messages = [event.get("message", "") for event in train("v2", *words).events()]
    assert any("blue, green. To keep them, use +experiment=update" in text for text in messages)
    assert not any("keeps its rows" in text for text in messages)
