"""`suggest` picks images that are worth a label, and its CSV trains once it is filled in."""

import base64
import csv
import io
import re
import shlex
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.spatial.distance import cdist
from support.commands import command
from support.datasets import load
from support.photos import make_photos, picture
from support.runs import Runs

from finetune_app import load_model, predict
from finetune_app.core.errors import UserError
from finetune_app.extras.suggest.command import most_useful


def first(count, pool, doubt=None, labelled=None):
    doubt = np.zeros(len(pool)) if doubt is None else doubt
    found = most_useful(pool, doubt, pool[:0] if labelled is None else labelled, count)
    return [next(found) for _ in range(count)]


def blobs(sizes):
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(0, 0.02, (len(kinds), len(sizes)))
    return (np.eye(len(sizes))[kinds] + noise).astype(np.float32), kinds


def test_each_kind_of_image_comes_once_before_any_comes_twice():
    pool, kinds = blobs([200, 100, 50, 30, 20])
    rows = [row for row, _ in first(5, pool)]
    assert kinds[rows].tolist() == [0, 1, 2, 3, 4]
    assert cdist(pool[rows[:1]], [pool[:200].mean(0)]) < np.median(cdist(pool[:200], pool[:200]))


def test_labelled_kinds_wait_and_doubtful_ones_go_first():
    pool, kinds = blobs([200, 100, 50, 30, 20])
    found = first(3, pool, 1.0 * (kinds == 4), labelled=pool[[0, 200]])
    assert kinds[[row for row, _ in found]].tolist() == [4, 2, 3]


def test_a_sample_of_a_large_pool_stands_for_all_of_it():
    pool, kinds = blobs([15_000, 5_000])
    found = {kinds[row]: images for row, images in first(2, pool, 0.1 * kinds)}
    assert found == pytest.approx({0: 15_000, 1: 5_000}, rel=0.05)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def smooth(seed):
    return picture(seed, seed % 3, (6, 5)).resize((96, 80), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suggest")
    for number in range(18):
        (own := folder / "photos" / ("red", "green", "blue")[number % 3]).mkdir(
            parents=True, exist_ok=True
        )
        smooth(number).save(own / f"{number}.png")
    run = Runs(folder, folder / "photos").train("run", "data.batch_size=6")
    shutil.copytree(folder / "photos", pool := folder / "pool")
    for number in range(18):
        smooth(number).resize((60, 50)).save(pool / f"old-{number}.jpg", quality=95)
    for number in range(100, 110):
        smooth(number).save(pool / f"{number}.png")
        smooth(number).resize((60, 50)).save(pool / f"{number}.jpg", quality=95)
    return run.path, pool


def suggested(model, *words, output, status=0):
    return command("suggest", model, *words, "--trust-code", "--output", output, status=status)


def test_nothing_labelled_and_no_copy_is_suggested(trained, tmp_path):
    run, pool = trained
    command("embed", run, pool, "--trust-code", "--output", tmp_path / "e.npz")
    lists = []
    for source in (pool, tmp_path / "e.npz"):
        assert "Only 10 different" in suggested(run, source, output=tmp_path / "next.csv").out
        lists.append(rows := rows_of(tmp_path / "next.csv"))
        stems = [row["path"].rpartition("/")[2][:-4] for row in rows]
        assert sorted(stems) == [str(number) for number in range(100, 110)]
    assert lists[0] == lists[1]
    answers = predict(load_model(run, trust_code=True), [row["path"] for row in rows])
    assert [(row["label"], row["guess"]) for row in rows] == [("", a["label"]) for a in answers]
    assert (tmp_path / "next.html").read_text().count('"thumbnail": "/9j/') == 10


def test_a_model_without_its_run_still_knows_what_it_was_trained_on(trained, tmp_path):
    run, pool = trained
    shutil.copytree(run / "model", tmp_path / "model")
    for model in (run, tmp_path / "model"):
        said = suggested(model, pool / "red", output=tmp_path / "next.csv", status=1).err
        assert "has no label yet" in said


def test_a_csv_that_was_changed_is_never_replaced(trained, tmp_path):
    suggested(*trained, "--count", 2, output=(table := tmp_path / "next.csv"))
    table.write_bytes(filled := table.read_bytes().replace(b",,", b",red,", 1))
    assert "may hold labels" in suggested(*trained, output=table, status=1).err
    assert table.read_bytes() == filled
    (tmp_path / "mine.html").write_text("mine")
    assert "mine.html exists" in suggested(*trained, output=tmp_path / "mine.csv", status=1).err
    said = suggested(tmp_path / "typo" / "model", trained[1], output=tmp_path / "a.csv", status=1)
    assert "not a model folder" in said.err


@pytest.fixture
def backbone(tmp_path):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    hf.ResNetModel(config).save_pretrained(tmp_path / "backbone")
    return tmp_path / "backbone"


@pytest.mark.parametrize(("kind", "black", "bands"), [("u2", 300, 1), ("f4", -50, 1), ("u2", 0, 5)])
def test_a_backbone_is_shown_deep_images_in_their_own_range(backbone, tmp_path, kind, black, bands):
    (pool := tmp_path / "pool").mkdir()
    for step in range(4):
        values = np.full((bands, 16, 16), black + 100 * step, kind)
        tifffile.imwrite(pool / f"{step}.tif", values, photometric="minisblack")
    suggested(backbone, pool, output=tmp_path / "deep.csv")
    thumbnails = re.findall(r'"thumbnail": "([\w+/=]+)', (tmp_path / "deep.html").read_text())
    greys = [np.mean(Image.open(io.BytesIO(base64.b64decode(text)))) for text in thumbnails]
    assert sorted(greys) == pytest.approx([0, 85, 170, 255], abs=2)


def test_once_round_the_loop_from_a_backbone(runs, backbone, tmp_path):
    pool = make_photos(tmp_path / "föhn, 1", {"blue": 10, "red": 10})

    def label(table, count):
        rows = rows_of(table)
        with table.open("w", encoding="utf-8-sig", newline="") as file:
            (written := csv.DictWriter(file, rows[0], delimiter=";")).writeheader()
            written.writerows(r | {"label": r["path"].split("/")[-2]} for r in rows[:count])
            written.writerows(rows[count:])
        return {row["path"] for row in rows[:count]}

    suggested(backbone, pool, "--count", 16, output=(one := tmp_path / "one.csv"))
    assert {row["guess"] for row in rows_of(one)} == {""}
    done = label(one, 14)
    words = "data=csv", f"data.labels={one}", "data.root=null", "data.batch_size=4"
    suggested(runs.train("first", *words).path, pool, output=(two := tmp_path / "two.csv"))
    suggested(backbone, pool, "--labelled", one, output=tmp_path / "cold.csv")
    rest = set(map(str, pool.glob("*/*"))) - done
    assert (
        {r["path"] for r in rows_of(two)}
        == {r["path"] for r in rows_of(tmp_path / "cold.csv")}
        == rest
    )
    label(two, 4)
    second = runs.train("second", *words, f"data.more_labels={two}")
    said = suggested(second.path, pool, output=(three := tmp_path / "drei, ü.csv")).out
    label(three, 1)
    more = shlex.split(said.rpartition("run.dir and ")[2])
    summary = runs.train("third", *words, *more, "data.folds=2", "run.max_steps=1").summary
    assert summary["cross_validation"]["samples"] == 14 + 4 + 1


@pytest.fixture
def read(tmp_path):
    """The labels that a run would train on, from earlier ones and a filled-in CSV."""
    make_photos(tmp_path / "photos", {"blue": 3, "red": 3})
    make_photos(tmp_path, {"new": 3})
    old = sorted(tmp_path.glob("photos/*/*"))

    def labels(header, cells, earlier=None, kind="one", guess="red", **keys):
        paths = [*sorted(tmp_path.glob("new/*")), old[0]]
        lines = (
            f"{p},{c},typical: like 3 image(s),{guess}" for p, c in zip(paths, cells, strict=False)
        )
        (table := tmp_path / "next.csv").write_text("\n".join([header, *lines]))
        keys = {"source": "folder", "root": str(tmp_path / "photos"), **keys}
        if earlier:
            rows = (f"{p.name},{earlier[1 + n // 3]}" for n, p in enumerate(old))
            (tmp_path / "old.csv").write_text("\n".join([earlier[0], *rows]))
            keys |= {"source": "csv", "labels": str(tmp_path / "old.csv")}
        source = load(tmp_path, kind, more_labels=str(table), **keys).source
        return [source.label(index) for index in range(6, len(source))], source

    return labels


@pytest.mark.parametrize("header", ["path,label,reason,guess", "Path,animal,why,label?", ""])
def test_a_partly_filled_csv_joins_class_folders(read, header):
    labels, source = read(header, ["blue", "", "green", "blue"])
    assert labels == ["blue", "green"]
    assert source.name(7) == "../new/0-0-02.png"
    assert any("adds new labels:\n  green" in warning for warning in source.warnings)


@pytest.mark.parametrize(
    ("kind", "earlier", "columns", "cells", "expected"),
    [
        ("one", ["photo,tint", "blue", "red"], "label", ["", "blue"], ["blue"]),
        ("several", ["photo,a,b", "1,0", "1,1"], "labels", ["b", "", "[]"], ["b", ""]),
        ("numbers", ["photo,kg", "1.5", "2"], "kg", ["", "3"], ["3.0"]),
        ("numbers", ["photo,kg", "1.5", "2"], "KG", ["", "3"], ["3.0"]),
        ("columns", ["photo,a,kg", "x,1.5", "y,2"], "a,kg", ["y,", ",", ",4"], ["a=y", "kg=4.0"]),
    ],
)
def test_it_joins_a_label_file_under_every_task(read, kind, earlier, columns, cells, expected):
    keys = {"file_column": "photo", "label_column": earlier[0].split(",")[1:], "guess": "1"}
    header = f"path,{columns},reason,guess"
    assert read(header, cells, earlier, kind, empty_labels="none", **keys)[0] == expected
    with pytest.raises(UserError, match="has no labels yet"):
        read(header, ["," * columns.count(",")] * 3, earlier, kind, **keys)


def test_the_guess_is_no_label_even_by_name(read, tmp_path):
    read("path,label,reason,guess", ["blue", "red", "blue"])
    table = str(tmp_path / "next.csv")
    source = load(tmp_path, source="csv", labels=table, label_column="guess").source
    assert [source.label(index) for index in range(3)] == ["blue", "red", "blue"]


def test_another_label_for_a_labelled_image_is_refused(read):
    with pytest.raises(UserError, match=r"other labels(.|\n)*blue/0-0-00.png"):
        read("path,label,reason,guess", ["", "", "", "red"])


@pytest.mark.parametrize(
    ("kind", "earlier", "columns", "cells", "lost"),
    [
        ("several", ["photo,a,b", "1,0", "1,1"], "a,b,owl", ["1,0,1", "0,1,0"], "owl"),
        ("several", ["photo,a,b", "1,0", "1,1"], "labels,b", ["a,", ",1"], "b"),
        ("one", ["photo,a,b", "1,0", "0,1"], "a,b,owl", ["1,0,0", "0,0,1"], "owl"),
        ("one", None, "label,tint", ["red,", ",blue"], "tint"),
        ("numbers", ["photo,kg,cm", "1.5,3", "2,4"], "kg,mc", ["1,2", "3,4"], "mc"),
        ("columns", ["photo,a,kg", "x,1.5", "y,2"], "aa,kg", ["x,1", "y,2"], "aa"),
    ],
)
def test_labels_of_a_later_file_are_never_passed_over(read, kind, earlier, columns, cells, lost):
    with pytest.raises(UserError, match=rf"next\.csv: .* those in {lost} would not be used"):
        read(f"path,{columns},reason,guess", cells, earlier, kind)


def test_the_label_columns_of_a_later_file_are_settled_by_their_names(read):
    earlier, header, cells = (
        ["photo,a,b", "1,0", "1,1"],
        "path,a,{},reason,guess",
        ["1,0,1", "0,1,0"],
    )
    labels, source = read(
        header.format("b,owl"), cells, earlier, "several", label_column=["a", "b"]
    )
    assert labels == ["a", "b"]
    assert any("Not read: owl." in note for note in source.notes)
    with pytest.raises(UserError, match="those in bb would not"):
        read(header.format("bb"), ["1,2", "3,4"], earlier, "numbers", label_column=["a", "b"])
    cells = ["3,4,blurred", "5,6,"]
    assert read(header.format("B,note"), cells, earlier, "numbers")[0] == ["3.0, 4.0", "5.0, 6.0"]


def test_a_run_with_groups_asks_for_the_group_of_each_suggestion(runs, trained, tmp_path):
    photos = sorted(trained[1].glob("*/*.png"))
    rows = (f"{path},{path.parent.name},p{n % 6}" for n, path in enumerate(photos))
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    words = "data=csv", f"data.labels={table}", f"data.root={trained[1]}", "data.batch_size=4"
    run = runs.train("run", *words, "data.group_column=patient", "run.max_steps=1")
    suggested(run.path, trained[1], output=tmp_path / "next.csv")
    assert list(rows_of(tmp_path / "next.csv")[0]) == [
        "path",
        "label",
        "patient",
        "reason",
        "guess",
    ]
