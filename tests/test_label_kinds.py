"""Several labels and measurements in label files, and groups."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import KINDS, load, names_in
from support.photos import make_photos, picture

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.flags import Flags
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.outputs import Numbers
from finetune_app.data.sources import open_source
from finetune_app.data.sources.files import list_labelled

FILES = [f"{number:02}.png" for number in range(60)]
LABELS = ["cat", "dog", "owl"]
LISTS = [["cat"], ["dog", "cat"], ["owl", "dog", "cat"], ["dog"], [], ["owl"]]
FLAGS = [[int(label in labels) for label in LABELS] for labels in LISTS]
NUMBERS = [0.5, -3.25, 1234.5, 1000000, 0.125, 7]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for number, name in enumerate(FILES):
        picture(number, size=(8, 8)).save(folder / name)
    return folder


def _write(folder, header, cells, delimiter=",", files=FILES):
    rows = [[f, *(c if isinstance(c, list) else [c])] for f, c in zip(files, cells, strict=False)]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["file", *header]] * bool(header) + rows)
    return {"source": "csv", "labels": str(folder / "labels.csv")}


def _read(kind, written, **options):
    return open_source(Config(data=DataConfig(**written, **options)), World(), KINDS[kind])


LONG = [(file, label) for file, own in zip(FILES, LISTS, strict=False) for label in own or [""]]
SEVERAL = {
    "Python": (["labels"], map(str, LISTS)),
    "tuples": (["labels"], (str(tuple(labels)) for labels in LISTS)),
    "JSON": (["Genre"], map(json.dumps, LISTS)),
    "NumPy": (["tags"], (str(np.array(labels)) for labels in LISTS)),
    "bare in brackets": (["tags"], (f"[{', '.join(labels)}]" for labels in LISTS)),
    "bars": (["Finding Labels"], map("|".join, LISTS)),
    "commas": (["what"], map(", ".join, LISTS)),
    "semicolons": (["label"], map(";".join, LISTS)),
    "spaces": (["tags"], map(" ".join, LISTS)),
    "one-hot": (["Unnamed: 0", *LABELS], ([row, *flags] for row, flags in enumerate(FLAGS))),
    "true and false": (LABELS, ([bool(flag) for flag in flags] for flags in FLAGS), ";"),
    "NumPy's savetxt": (LABELS, ([f"{flag:.18e}" for flag in flags] for flags in FLAGS)),
    "ticks": (LABELS, (["x" * flag for flag in flags] for flags in FLAGS)),
    "one and minus one": (LABELS, ([2 * flag - 1 for flag in flags] for flags in FLAGS), " "),
    "a row for each": (["label"], [label for _, label in LONG], ",", [file for file, _ in LONG]),
    "no header, ragged": ([], LISTS),
    "no header, spaces": ([], LISTS, " "),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_labels_in_any_form(folder, form):
    source = _read("several", _write(folder, *SEVERAL[form]), empty_labels="none")
    assert (source.classes, source.targets.tolist()) == (LABELS, FLAGS)
    assert source.targets.dtype == np.float32


def test_a_vector_of_flags_is_not_the_labels_0_and_1(folder):
    source = _read("several", _write(folder, ["labels"], map(str, FLAGS)))
    assert (source.classes, source.targets.tolist()) == (["0", "1", "2"], FLAGS)


def test_a_label_in_a_row_of_its_own_keeps_its_spaces_and_commas(folder):
    written = _write(
        folder, ["label"], ["sea lion", "hat, red", "sea lion"], ",", FILES[:1] + FILES
    )
    assert _read("several", written).classes == ["hat, red", "sea lion"]


words = st.text("ab '\",|[]\\é", min_size=1, max_size=5).map(lambda text: " ".join(text.split()))


@settings(max_examples=40)
@given(
    st.lists(st.lists(words.filter(bool), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from([str, json.dumps]),
)
def test_whatever_list_python_prints_is_read_back(folder, lists, printed):
    source = _read("several", _write(folder, ["labels"], map(printed, lists)))
    assert [set(np.compress(row, source.classes)) for row in source.targets] == list(
        map(set, lists)
    )


def _european(text):
    return text.translate(str.maketrans(",.", ".,"))


MEASUREMENTS = {
    "plain": (["weight"], NUMBERS),
    "exponents": (["weight"], (f"{number:e}" for number in NUMBERS)),
    "decimal commas": (["weight"], (_european(str(number)) for number in NUMBERS), ";"),
    "quoted decimal commas": (["weight"], (_european(str(number)) for number in NUMBERS)),
    "thousands": (["weight"], (f"{number:,}" for number in NUMBERS)),
    "European thousands": (["weight"], (_european(f"{number:,}") for number in NUMBERS), ";"),
    "thin spaces": (["weight"], (f"{number:,}".replace(",", "\u202f") for number in NUMBERS)),
    "a unit": (["weight"], (f"{number} kg".replace("-", "\u2212") for number in NUMBERS)),
    "ids and text": (["patient_id", "weight", "fold", "sex"], ([7, n, 1, "f"] for n in NUMBERS)),
    "a usual name": (["width", "target"], ([640, number] for number in NUMBERS)),
    "no header": ([], ([number, "mono"] for number in NUMBERS), " "),
    "no header, commas": ([], ([_european(str(number)), "mono"] for number in NUMBERS), " "),
}


@pytest.mark.parametrize("form", MEASUREMENTS)
def test_measurements_in_any_form(folder, form):
    assert _read("numbers", _write(folder, *MEASUREMENTS[form])).targets.T.tolist() == [NUMBERS]


def test_several_measurements_keep_their_names_and_order(folder):
    written = _write(folder, ["y", "x", "z"], [[1, 2, 3], [4, "NA", 6], [7, 8, 9]])
    source = _read("numbers", written, ignore_labels=["NA"])
    assert (source.classes, source.targets.tolist()) == (["y", "x", "z"], [[1, 2, 3], [7, 8, 9]])
    assert _read("numbers", written, label_column=["z", "y"]).targets[0].tolist() == [3, 1]


def test_an_ambiguous_decimal_mark_is_asked_for(folder):
    written = _write(folder, ["price"], ["1,250", "80"])
    with pytest.raises(UserError, match=r"line 2 has '1,250'.* be 1250 or 1\.25.*data\.decimal"):
        _read("numbers", written)
    assert _read("numbers", written, decimal="comma").targets[0] == 1.25


@pytest.mark.parametrize(
    ("kind", "header", "cells", "message"),
    [
        ("numbers", ["age"], [1, "old", 3], "line 3 has 'old'"),
        ("numbers", ["age"], [1.5, "2,5"], "line 3 has '2,5'.*line 2 has '1.5'"),
        ("numbers", ["mass"], ["2 kg", "900 g"], "different units"),
        ("numbers", ["mass"], [1, "1e99"], "too large"),
        ("numbers", ["label"], LABELS, "no column holds numbers"),
        ("several", LABELS, [*FLAGS, [0, 2, 1]], "line 8 has '2' in the column dog"),
        ("several", ["tags"], ["['a', 'b']", "['a', 'c"], "not a whole list"),
        ("one", ["label"], list(map(str, LISTS)), "task=multi_label"),
        ("one", ["tags"], list(map("|".join, filter(None, LISTS))), "task=multi_label"),
        ("one", ["tags"], list(map(" ".join, filter(None, LISTS))), "task=multi_label"),
        ("one", ["tags"], ["a|b", "b|c", "a|c"], "task=multi_label"),
        ("one", LABELS, FLAGS, "task=multi_label"),
        ("one", ["label"], NUMBERS, "task=regression"),
        ("one", ["label"], range(100, 160), "task=regression"),
        ("one", ["age"], NUMBERS, "task=regression"),
    ],
)
def test_labels_that_do_not_fit_the_task_name_the_cause(folder, kind, header, cells, message):
    with pytest.raises(UserError, match=message):
        _read(kind, _write(folder, header, cells))


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (["dog", "hot dog", "tench, Tinca tinca"], {}),
        (["Apple, healthy", "Apple, rust", "Pear, healthy", "Pear, rust"], {}),
        (["bull", "bull dog", "dog", "sea", "sea bird", "sea dog", "sea eel", "sea lion"], {}),
        (["0.0", "1.0", "2.0"], {}),
        (["1.1", "1.2", "2.1"], {"plain_labels": True}),
    ],
)
def test_class_names_may_hold_commas_and_digits(folder, classes, options):
    assert _read("one", _write(folder, ["label"], classes), **options).classes == classes


def test_a_model_is_scored_in_the_order_of_its_own_outputs(folder):
    config = DataConfig(**_write(folder, ["year", *LABELS], ([1999, *flags] for flags in FLAGS)))
    found = list_labelled(config, Flags, ["owl", "fox", "cat", "dog"])
    np.testing.assert_equal(found.targets, [[owl, np.nan, cat, dog] for cat, dog, owl in FLAGS])
    assert found.warnings[-1].endswith("no labels here:\n  fox")
    assert list_labelled(config, Numbers, ["owl", "year"]).targets[2].tolist() == [1, 1999]
    config = DataConfig(**_write(folder, ["tags"], ["cat", "cat|dog"]))
    assert list_labelled(config, Flags, LABELS).targets.tolist() == [[1, 0, 0], [1, 1, 0]]
    config = DataConfig(**_write(folder, ["colour", "Art"], [["red", "owl"], ["red", "owl"]]))
    assert list_labelled(config, OneClass, LABELS).targets.tolist() == [2, 2]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["one", "several", "numbers"])
def test_a_group_stays_on_one_side_of_a_made_split(folder, tmp_path, kind, seed):
    senders = np.random.default_rng(seed).geometric(0.12, len(FILES))
    labels = {"one": LABELS, "several": list(map(str, LISTS)), "numbers": NUMBERS}[kind] * 20
    written = _write(folder, ["label", "sender"], map(list, zip(labels, senders, strict=False)))
    dataset = load(tmp_path, kind, seed, group_column="sender", **written)
    train, validation = (dataset.splits[split] for split in ("train", "validation"))
    assert set(senders[train]).isdisjoint(senders[validation])
    assert 9 <= len(validation) <= 15
    assert (len(train) + len(validation), dataset.warnings) == (60, [])


def test_a_pattern_finds_groups_in_paths_and_copies_join_theirs(tmp_path):
    root = tmp_path / "parts"
    for part in range(6):
        make_photos(root, {"bad": 2, "good": 2}, seed=part)
    for part in range(1, 5):
        picture([0, 0, 0]).save(root / f"bad/{part}-copy.png")
    dataset = load(tmp_path, source="folder", root=str(root), group_pattern=r"/(\d+)-")
    sides = [
        {name.split("/")[1][0] for name in names_in(dataset, s)} for s in ("train", "validation")
    ]
    assert sorted(map(sorted, sides)) == [list("01234"), ["5"]]
    with pytest.raises(UserError, match="does not fit bad/0-0-00"):
        load(tmp_path, source="folder", root=str(root), group_pattern="copy")


def test_an_image_whose_group_was_trained_on_is_left_out_of_the_score(folder, tmp_path):
    rows = [["a", "train", 7], ["b", "train", 8], ["a", "val", "7.0"], ["b", "val", 9]]
    written = _write(folder, ["label", "split", "patient"], rows)
    dataset = load(tmp_path, group_column="patient", **written)
    assert dataset.splits["validation"].tolist() == [3]
    assert any(text.startswith("1 validation image is left out") for text in dataset.warnings)


def test_measured_images_keep_the_split_of_their_folders(photos, tmp_path):
    files = sorted(path.relative_to(photos).as_posix() for path in photos.rglob("*.png"))
    written = _write(tmp_path, [], range(61), " ", files)
    assert list(np.bincount(_read("numbers", written, root=str(photos)).splits)) == [48, 13]
    assert not _read("numbers", written, root=str(photos), split_column="none").splits.any()


def test_a_name_of_two_words_is_not_two_labels(folder):
    assert _read("several", _write(folder, ["tags"], ["sea lion", "cat"])).classes == [
        "cat",
        "sea lion",
    ]
    config = DataConfig(**_write(folder, ["tags"], ["sea lion", "sea eel"]))
    assert list_labelled(config, Flags, ["sea eel", "sea lion"]).targets.tolist() == [
        [0, 1],
        [1, 0],
    ]


@pytest.mark.parametrize("form", ["utf-16", "utf-32", "xlsx", "R", "no header", "1.0"])
def test_a_table_saved_another_way_gives_the_same_samples(folder, tmp_path, form):
    frame = pd.DataFrame(
        {"file": FILES[:4], "label": list("0101"), "split": ["train"] * 3 + ["val"]}
    )
    path = tmp_path / ("labels.xlsx" if form == "xlsx" else "labels.csv")
    if form == "xlsx":
        frame.astype({"label": int}).to_excel(path, index=False)
    elif form == "R":
        frame.to_csv(path, index_label=False)
    elif form == "1.0":
        frame.assign(label=["0", "1", "0.0", "1.0"]).to_csv(path, index=False)
    else:
        encoding = form if form.startswith("utf") else "utf-8"
        frame.to_csv(path, index=False, header=form != "no header", encoding=encoding)
    source = _read("one", {"source": "csv", "labels": str(path), "root": str(folder)})
    assert (source.classes, source.targets.tolist()) == (["0", "1"], [0, 1, 0, 1])
    assert source.splits.tolist() == [0, 0, 0, 1]


def test_a_header_without_a_name_for_the_files_keeps_its_names(folder):
    (folder / "labels.csv").write_text(f"2\nBald Young\n{FILES[0]} -1 1\n{FILES[1]} 1 -1\n")
    source = _read("several", {"source": "csv", "labels": str(folder / "labels.csv")})
    assert (source.classes, source.targets.tolist()) == (["Bald", "Young"], [[0, 1], [1, 0]])


def test_names_with_spaces_are_never_split_unasked(folder):
    names = ["polar bear", "sea lion", "sea turtle"]
    with pytest.raises(UserError, match="one label or several"):
        _read("several", written := _write(folder, ["tags"], names))
    assert _read("several", written, label_separator="none").classes == names
    (folder / "labels.csv").write_text("".join(map("{} {}\n".format, FILES, names)))
    with pytest.raises(UserError, match="'polar bear' could be one label"):
        _read("one", written)
