"""Shots of one specimen stay on one side of every split and fold."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import binomtest
from support.datasets import load_folder
from support.scores import judged
from support.specimens import save, shot, specimen, specimen_of

from finetune_app.data import neighbours
from finetune_app.data.copies import linked
from finetune_app.tasks.registry import new_task

HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
GROUPED = "data.group_look_alikes=true"


def _shots(root, counts, first=0):
    """`counts` has each specimen's number of shots. Its class is a or b in turn."""
    for number, count in enumerate(counts, first):
        for take in range(count):
            image = shot(specimen(number), [number, take])
            save(image, root / "ab"[number % 2] / f"{number}_{take}.png")
    return root


def _sides(run):
    return {
        n: e[0] for n, e in json.loads((run.path / "dataset.json").read_text())["images"].items()
    }


def _parted(run):
    sides = defaultdict(set)
    for name, side in _sides(run).items():
        sides[specimen_of(name)].add(side)
    return [number for number, own in sides.items() if len(own) > 1]


def _said(run, kind):
    return "\n".join(event["message"] for event in run.events(kind))


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    return _shots(tmp_path_factory.mktemp("shots"), [4] * 36 + [1] * 10 + [30, 30])


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 5, 12, 40]), min_size=30, max_size=50), st.booleans())
def test_planted_clusters_of_any_size_are_found_exactly(sizes, in_small_leaves):
    generator = torch.Generator().manual_seed(0)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    centres = torch.randn(len(sizes), 256, generator=generator)
    vectors = centres[truth] + 0.1 * torch.randn(len(truth), 256, generator=generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_MAX_LEAF_ROWS", 256 if in_small_leaves else 4096)
        links = neighbours.close_pairs(vectors, 0.6, 0.4)
    assert linked(len(truth), links.pairs.T).tolist() == truth.tolist()


@pytest.mark.parametrize("folds", ["null", "3"])
def test_shots_stay_together_and_count_once(runs, shots, folds):
    words = HEAD, f"data.root={shots}", f"data.folds={folds}"
    run = runs.train("run", *words, GROUPED, report=True)
    assert _parted(run) == []
    assert len(_parted(runs.train("plain", *words))) > 15

    scores = run.summary["validation"]
    assert scores["groups"] <= len({specimen_of(n) for n, s in _sides(run).items() if s != "train"})
    review = json.loads((run.path / "review.json").read_text())
    assert 30 <= review["family_count"] <= 38
    assert f"Found {review['family_count']} groups of look-alike" in _said(run, "note")
    assert review["families"][0]["thumbnails"][2] in (run.path / "report.html").read_text()


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_shots_stay_together_whatever_their_labels(runs, shots, task):
    random = np.random.default_rng(0)
    cells = ["x,y", "x", "y", "x,z"] if task == "multi_label" else np.arange(100) / 7
    rows = [f'{path},"{random.choice(cells)}"' for path in sorted(shots.glob("*/*"))]
    (labels := runs.folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    run = runs.train("run", HEAD, GROUPED, "data=csv", f"data.labels={labels}", f"task={task}")
    assert _parted(run) == []


def test_look_alikes_join_the_users_groups(runs, shots):
    """Each group has half the shots of a specimen."""
    rows = [
        f"{path},{path.parent.name},{specimen_of(path.name)}-{int(path.stem[-1]) % 2}"
        for path in sorted(shots.glob("*/*"))
    ]
    (labels := runs.folder / "labels.csv").write_text("\n".join(["file,label,visit", *rows]))
    words = "data=csv", f"data.labels={labels}", "data.group_column=visit"
    assert _parted(runs.train("run", HEAD, GROUPED, *words)) == []
    assert _parted(runs.train("plain", HEAD, *words)) != []


def test_the_split_is_the_same_on_two_ranks_and_for_another_image_size(runs, shots, two_ranks):
    words = HEAD, GROUPED, f"data.root={shots}"
    one = runs.train("one", *words)
    assert _sides(runs.train("two", *words, "data.image_size=24", on=two_ranks)) == _sides(one)


def _no_weights(download):
    return None


OFFLINE = [("finetune_app.run.plan.embedder_weights", _no_weights)]


def test_a_resume_keeps_its_split_without_the_weights_that_found_it(runs, shots):
    words = GROUPED, f"data.root={shots}"
    before = _sides(runs.train("run", *words, "run.max_steps=2"))
    run = runs.train("run", *words, "run.max_steps=4", patches=OFFLINE)
    assert (run.summary["steps"], _sides(run)) == (4, before)
    assert "are not at hand" not in _said(run, "warning")


def test_without_the_weights_mirrors_and_darker_copies_still_stay_together(runs):
    for number in range(40):
        image = specimen(number)
        copies = image, ImageOps.mirror(image), image.point(lambda level: 0.8 * level)
        for take, copy in enumerate(copies):
            save(copy, runs.folder / "photos" / "ab"[number % 2] / f"{number}_{take}.png")
    run = runs.train("run", HEAD, GROUPED, f"data.root={runs.folder / 'photos'}", patches=OFFLINE)
    assert _parted(run) == []
    assert "are not at hand" in _said(run, "warning")


def test_a_given_split_is_kept_and_its_look_alikes_are_counted(runs):
    root = runs.folder / "photos"
    _shots(root / "train", [2] * 40)
    _shots(root / "val", [1] * 10, first=100)
    for number in range(6):
        image = shot(specimen(number), [number, 9])
        save(image, root / "val" / "ab"[number % 2] / f"{number}_9.png")
    run = runs.train("run", HEAD, GROUPED, f"data.root={root}")
    scores = run.summary["validation"]
    assert scores["samples"] + scores["left_out"] == 16  # a shot may be as close as a copy
    assert 6 <= scores["look_alikes"] + scores["left_out"] <= 8  # objects can be alike by chance
    assert f"{scores['look_alikes']} of the {scores['samples']} validation" in _said(run, "warning")
    assert "look like training images" in (run.path / "model/README.md").read_text()


@pytest.mark.parametrize("parts", [["."], ["train", "val"]])
@pytest.mark.parametrize("count", [3, 10, 40])
def test_a_fixed_camera_trains_and_says_what_its_score_is_worth(runs, parts, count):
    random, root = np.random.default_rng(0), runs.folder / "photos"
    for part in parts:
        for number in range(2 * count):
            pixels = np.asarray(specimen(number % 2)) + random.normal(0, 2, (64, 64, 3))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            save(image, root / part / "ab"[number % 2] / f"{number}.png")
    run = runs.train("run", HEAD, GROUPED, f"data.root={root}")
    assert run.summary["validation"]["samples"] == (
        2 * count if "val" in parts else 2 * max(1, count // 5)
    )
    assert "as under a fixed camera" in _said(run, "warning")


def test_thirty_sizes_of_a_picture_are_one_family(runs):
    for number in range(12):
        for side in range(50, 80):
            image = specimen(number, 96).resize((side, side))
            save(image, runs.folder / "photos" / "ab"[number % 2] / f"{number}_{side}.png")
    run = runs.train("run", HEAD, f"data.root={runs.folder / 'photos'}")
    assert _parted(run) == []
    assert run.summary["validation"]["groups"] == 2


def test_hundreds_of_shots_of_a_specimen_are_one_family(runs):
    root = _shots(runs.folder / "photos", [150, 150] + [1] * 160)
    assert _parted(runs.train("run", HEAD, GROUPED, f"data.root={root}")) == []


@pytest.mark.parametrize("folds", [None, 4])
def test_a_lazy_run_keeps_numbered_shots_together(tmp_path, folds):
    for number in range(4000):
        image = Image.new("RGB", (4, 4), (number % 250, number // 250, 0))
        save(image, tmp_path / "photos" / "ab"[number // 2000] / f"{number // 3:04}_{number}.png")

    def parted(**options):
        dataset = load_folder(tmp_path / "photos", decode="lazy", folds=folds, **options)
        sides = dataset.folds + np.isin(np.arange(4000), dataset.splits["validation"])
        assert np.bincount(sides)[1] == pytest.approx(1000 if folds else 800, rel=0.1)
        return len({(specimen_of(dataset.name(i)), side) for i, side in enumerate(sides)}) - 1334

    assert parted() < 40
    assert parted(group_look_alikes=False) > 500


def test_six_different_images_of_a_class_are_split_as_ever(runs):
    for number in range(60):
        save(specimen(number), runs.folder / "photos" / f"c{number % 10}" / f"{number}_0.png")
    words = HEAD, f"data.root={runs.folder / 'photos'}"
    scores = runs.train("run", *words, GROUPED).summary["validation"]
    assert (scores["samples"], scores["groups"], scores["look_alikes"]) == (10, 10, 0)


def test_a_test_split_does_not_change_which_images_validate(runs, shots):
    root = shutil.copytree(shots, runs.folder / "photos/train").parent
    alone = _sides(runs.train("alone", HEAD, GROUPED, f"data.root={root}"))
    _shots(root / "test", [2] * 30, first=30)
    assert _sides(runs.train("run", HEAD, GROUPED, f"data.root={root}")).items() >= alone.items()


def test_repeating_each_image_in_its_group_does_not_narrow_an_interval():
    random = np.random.default_rng(0)
    truth, rows = random.integers(2, size=60), np.repeat(np.arange(60), 5)
    task = new_task("single_label", ["a", "b"])
    logits = (np.eye(2)[truth] + random.normal(size=(60, 2))).astype(np.float32)
    found = judged(task, task.reduce_arrays(logits[rows], truth[rows]), truth[rows], rows)
    right = int((logits.argmax(1) == truth).sum())
    expected = binomtest(right, 60).proportion_ci(method="wilson")
    assert found["interval"]["accuracy"] == pytest.approx(list(expected))

    numbers = random.normal(size=(60, 1)).astype(np.float32)
    guesses, task = (
        numbers + random.normal(size=(60, 1)).astype(np.float32),
        new_task("regression", ["kg"]),
    )
    once = task.baseline_and_intervals(guesses, numbers)["interval"]["mae"]
    assert task.baseline_and_intervals(guesses[rows], numbers[rows], rows)["interval"][
        "mae"
    ] == pytest.approx(once)
    assert np.ptp(
        task.baseline_and_intervals(guesses[rows], numbers[rows])["interval"]["mae"]
    ) < 0.6 * np.ptp(once)
