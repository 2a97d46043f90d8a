"""The page to label in, in Chromium: its keys, its storage, and training on what it saves."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import command
from support.configs import quickly_composed
from support.runs import Run, train_here

from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.extras.labelling.page import Field, Item, write_page
from finetune_app.run.plan import open_labelled_source

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Debian's chromium")

CLASSES = ["=1+1", '</script><b>é"x', "plain"]
HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
TINY = "+experiment=folder", "model.name=test_resnet", "model.pretrained=false", HEAD


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def page(browser):
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        yield page
    assert not problems


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter(page, text):
    page.keyboard.type(text)
    press(page, "Enter")


def save(page, path):
    with page.expect_download() as download:
        press(page, "Control+s")
    download.value.save_as(path)
    return path


def labels_read(*words):
    source = open_labelled_source(quickly_composed(list(map(str, words))), World())
    return {source.path(index).name: source.label(index) for index in range(len(source))}


def train(folder, *words):
    places = f"run.dir={folder}", f"cache.dir={folder.parent / 'cache'}"
    fixed = "tracker=none", "data.image_size=32", "data.group_look_alikes=false"
    train_here(World(), quickly_composed([*TINY, *words, *places, *fixed]))
    return Run(folder)


def photo(path, seed):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 80, (5, 6, 3), np.uint8)
    pixels[..., seed % 3] += 170
    Image.fromarray(pixels).resize((64, 48)).save(path)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On a label file in which the first image has the second's class."""
    folder = tmp_path_factory.mktemp("labelling")
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"])
        for number in range(45):
            photo(folder / "photos" / f"{number}.png", number)
            writer.writerow([f"photos/{number}.png", CLASSES[max(number, 1) % 3]])
    data = "data=csv", f"data.labels={folder / 'labels.csv'}"
    return train(folder / "run", *data), data


def test_keys_label_a_reload_keeps_it_and_the_saved_file_trains(trained, page, tmp_path):
    run, data = trained
    for number in range(100, 107):
        photo(tmp_path / "pool" / f"=<i>'{number},\"é.png", number)
    table = tmp_path / "next.csv"
    command("suggest", run.path, tmp_path / "pool", "--output", table)
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    names = [Path(row["path"]).name for row in rows]
    classes = run.summary["classes"]

    page.goto(table.with_suffix(".html").as_uri())
    press(page, "Enter", "2", "ArrowRight")  # the guess, the second class, and none
    enter(page, "pla")
    page.reload()
    assert page.inner_text("#progress") == "Image 5 of 7 · 3 labelled"
    enter(page, "'@new")
    press(page, "1", "Control+z", " ")
    assert page.is_visible("#large")
    press(page, "Escape")
    assert page.locator("#classes span").all_inner_texts() == [*classes, "'@new"]
    assert sum(map(int, page.locator("#classes small").all_inner_texts())) == 4

    saved = save(page, tmp_path / "saved.csv")
    with saved.open(encoding="utf-8-sig") as file:
        assert not any(cell.startswith(("=", "@")) for row in csv.reader(file) for cell in row)
    assert labels_read("data=csv", f"data.labels={saved}") == {
        names[0]: rows[0]["guess"].removeprefix("'"),
        names[1]: classes[1],
        names[3]: "plain",
        names[4]: "'@new",
    }
    summary = train(tmp_path / "run", *data, f"data.more_labels={saved}").summary
    assert summary["train_samples"] + summary["validation"]["samples"] == 49
    assert set(summary["classes"]) == {*CLASSES, "'@new"}


def test_corrections_replace_labels_and_leave_the_users_file_alone(trained, page, tmp_path):
    run, data = trained
    before = labels_read(*data)
    page.goto((run.path / "suspects.html").as_uri())
    assert "/0.png" in page.inner_text("#about")
    assert CLASSES[1] in page.inner_text("#present")
    press(page, "Enter")
    saved = save(page, tmp_path / "corrections.csv")
    assert labels_read(*data, f"data.corrections={saved}") == before | {"0.png": CLASSES[0]}
    assert labels_read(*data) == before

    other = photo(tmp_path / "a" / "0.png", 0), photo(tmp_path / "b" / "1.png", 1)
    with pytest.raises(UserError, match="not in this run's data"):
        labels_read("data=folder", f"data.root={other[0].parents[1]}", f"data.corrections={saved}")


def blank_page(page, folder, fields, guesses, count=3):
    reason = "typical: like 1 image(s)"
    files = [photo(folder / "pool" / f"{number}.png", number) for number in range(count)]
    items = [Item(file, reason, "", "a guess", guesses) for file in files]
    write_page(folder / "page.html", items, fields, "next.csv", "suggest", "")
    page.goto((folder / "page.html").as_uri())


def test_several_labels_and_none_are_told_from_a_skip(page, tmp_path):
    blank_page(page, tmp_path, [Field("labels", "labels", ["a, b", "c", "d"])], [["c"]], 4)
    press(page, "1", "Enter", "2", "Enter", "ArrowRight", "3", "Enter")
    saved = save(page, tmp_path / "next.csv")
    config = quickly_composed(["task=multi_label", "data=csv", f"data.labels={saved}"])
    source = open_labelled_source(config, World())
    assert source.classes == ["a, b", "c", "d"]
    assert source.targets.tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 1]]


def test_numbers_are_checked_and_a_correction_keeps_the_cells_that_it_leaves(page, tmp_path):
    blank_page(page, tmp_path, [Field("size", "number"), Field("age", "number")], ["7", "8"])
    enter(page, "1,5")
    assert "not a number" in page.inner_text("#problem")
    press(page, "Escape")
    enter(page, "-1.5")
    saved = save(page, tmp_path / "corrections.csv")
    lines = [f"pool/{number}.png,{number}.5,{10 + number}" for number in range(3)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,size,age", *lines]))
    words = "task=regression", "data=csv", f"data.labels={tmp_path / 'labels.csv'}"
    columns = f"data.label_column={json.dumps(['size', 'age'])}"
    config = quickly_composed([*words, columns, f"data.corrections={saved}"])
    targets = open_labelled_source(config, World()).targets
    np.testing.assert_array_equal(targets, [[-1.5, 10], [1.5, 11], [2.5, 12]])
