"""A table means the same under every task and in every file, and nothing in it is guessed."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.datasets import KINDS
from support.photos import make_photos, picture

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.sources import open_source
from finetune_app.data.sources.files import list_labelled

NAN = np.nan


def _open(kind="one", **options):
    return open_source(Config(data=DataConfig(**options)), World(), KINDS[kind])


def _labels(source):
    return {source.name(row): source.label(row) for row in range(len(source))}


@pytest.fixture
def write(tmp_path):
    """Rows are set apart by spaces, and get a file each."""

    def write(header, rows, name="labels.csv", first=0, delimiter=","):
        lines = [f"file{delimiter}{header}"] if header else []
        for number, row in enumerate(rows.split(), first):
            (tmp_path / f"p{number:02}.png").touch()
            lines.append(f"p{number:02}.png{delimiter}{row.replace('_', ' ')}")
        (tmp_path / name).write_text("\n".join(lines))
        return {"source": "csv", "labels": str(tmp_path / name)}

    return write


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mark", ["NA", "None", "?", "-", "#DIV/0!", "-999.00"])
def test_an_unknown_or_ignored_cell_among_numbers_is_no_label(write, kind, mark):
    written = write("sick", f"0 {mark} 1 {mark}")
    source = _open(kind, label_column="sick", ignore_labels=["-999"], **written)
    assert list(_labels(source)) == ["p00.png", "p02.png"]


@pytest.mark.parametrize("kind", ["one", "several", "columns"])
@pytest.mark.parametrize("mark", ["NA", "N/A", "?", "nan"])
def test_an_unknown_cell_among_names_is_no_class(write, kind, mark):
    written = write("label", f"cat {mark} None - cat None -")
    source = _open(kind, label_column="label", **written)
    assert [name.rpartition("=")[2] for name in source.classes] == ["-", "None", "cat"]
    assert len(source) == 6
    assert len(_open(kind, label_column="label", plain_labels=True, **written)) == 7


@pytest.mark.parametrize("kind", ["one", "several", "columns"])
def test_na_among_codes_is_asked_about(write, kind):
    options = {"label_column": "region", **write("region", "EU NA APAC EU NA APAC")}
    with pytest.raises(UserError, match=r"NA beside EU.*plain_labels.*ignore_labels=\[NA\]"):
        _open(kind, **options)
    for answer, expected in (
        ({"plain_labels": True}, ["APAC", "EU", "NA"]),
        ({"ignore_labels": ["NA"]}, ["APAC", "EU"]),
    ):
        source = _open(kind, **options, **answer)
        assert [name.rpartition("=")[2] for name in source.classes] == expected
        assert len(source) == 2 * len(expected)


def test_an_output_says_how_to_keep_minus_one_as_a_class(write):
    options = write("mood", "1 0 -1 1 0 -1")
    assert "+data.column_kinds.mood=class" in " ".join(_open("columns", **options).notes)
    source = _open("columns", column_kinds={"mood": "class"}, **options)
    assert source.classes == ["mood=-1", "mood=0", "mood=1"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1,0 0,1 -1,1 ,0", [1, 0, NAN, 0]),
        ("1,0 0,1 ,1 1,0", [1, 0, NAN, 1]),
        ("yes,no no,yes -,yes -1,no", [1, 0, NAN, NAN]),
        ("x, ,x ?,x x,", [1, 0, NAN, 1]),
        ("1,0 ,1 -1,1 ,0", [1, 0, NAN, 0]),
    ],
)
def test_flags_are_the_same_labels_as_outputs(write, cells, expected):
    options = {"label_column": ["a", "b"], **write("a,b", cells)}
    np.testing.assert_array_equal(_open("several", **options).targets[:, 0], expected)
    outputs = _open("columns", **options)
    assert len(outputs.classes) == 4
    np.testing.assert_array_equal(outputs.targets[:, 1], expected)


def test_a_measurement_with_gaps_never_becomes_classes(write):
    rows = "a,1.5 b,- a,2.5 b,- a,4 b,7"
    source = _open("columns", **write("kind,area", rows))
    np.testing.assert_array_equal(source.targets[:, 2], [1.5, NAN, 2.5, NAN, 4, 7])
    with pytest.raises(UserError, match="'lost' in the column area"):
        _open("columns", **write("kind,area", rows.replace("-", "lost")))


@pytest.mark.parametrize(
    ("kind", "header", "rows", "column"),
    [
        ("one", "", "1,2,8,9,cat 1,3,7,9,dog 2,2,8,8,cat", "6"),
        ("several", "", "red,cat red,dog blue,cat blue,cat", "3"),
        ("one", "x,y,animal", "1,2,cat 1,3,dog 2,2,cat", "animal"),
        ("one", "young,old,animal", "1,0,cat 1,0,dog 0,1,cat 0,1,dog", "animal"),
    ],
)
def test_no_column_is_guessed_where_several_fit(write, kind, header, rows, column):
    with pytest.raises(UserError, match=r"data\.label_column"):
        _open(kind, **write(header, rows))
    assert _open(kind, label_column=column, **write(header, rows)).classes == ["cat", "dog"]


def test_a_constant_or_another_name_for_the_class_is_no_rival(write):
    assert _open(**write("", "cat,0,640 dog,1,640 cat,0,640")).classes == ["cat", "dog"]


def test_a_column_of_origins_is_no_split(write):
    assert not _open(**write("label,dataset", "a,coco b,voc")).splits.any()


@pytest.mark.parametrize(
    ("kind", "header", "first", "later", "expected"),
    [
        ("several", "a;b", "1;0 -1;1 0;1", "1;-1 -1;1", [[1, NAN], [NAN, 1]]),
        ("several", "a;b", "1;0 ;1 0;1", "1; ;1", [[1, NAN], [NAN, 1]]),
        ("several", "a;b", "1;0 -1;1 ;1", "1;0 ;1", [[1, 0], [0, 1]]),
        ("columns", "a", "1 0 -1", "1 -1", [[0, 1]]),
        ("numbers", "kg", "2,5 1.000", "1.250 3", [[1250], [3]]),
        ("numbers", "kg", "2,5 1.000", "1.25 3", [[1.25], [3]]),
        ("one", "label;a;b", "a;1;1 b;0;0", "b;1;0 a;0;1", [1, 0]),
        ("one", "kind;site", "a;a b;a", "b;a a;b", [1, 0]),
    ],
)
def test_a_later_file_is_read_as_the_first(write, kind, header, first, later, expected):
    options = write(header, first, delimiter=";")
    options |= {"label_column": "kind"} if "site" in header else {}
    trained = _open(kind, **options)
    written = write(header, later, "later.csv", 10, ";")
    scored = list_labelled(DataConfig(**written), KINDS[kind], trained.classes, trained.conventions)
    np.testing.assert_array_equal(scored.targets, expected)
    for key in ("validation_labels", "more_labels"):
        both = _open(kind, **options, **{key: written["labels"]})
        np.testing.assert_array_equal(both.targets[len(trained) :], expected)


def test_a_class_that_lost_its_zeros_is_scored_unless_two_fit(write):
    config = DataConfig(**write("label", "12 7"))
    assert list_labelled(config, KINDS["one"], ["007", "012"]).targets.tolist() == [1, 0]
    assert list_labelled(config, KINDS["one"], ["007", "07", "12"]).unknown_classes == {"7": 1}


@pytest.mark.parametrize("kind", ["several", "columns"])
def test_empty_flags_that_mean_no_beside_zeros_are_counted(write, kind):
    source = _open(kind, label_column=["a", "b"], **write("a,b", "1,0 0,1 ?,1 ,0"))
    assert any(note.startswith("1 empty flag means no") for note in source.notes)


def test_another_unit_in_a_later_file_is_refused(write):
    later = write("mass", "900_g", "later.csv", 10)["labels"]
    with pytest.raises(UserError, match=r"'900 g'.* in kg"):
        _open("numbers", validation_labels=later, **write("mass", "1_kg 2_kg"))


def test_a_workbook_s_numbers_have_no_decimal_mark(write, tmp_path):
    write("kg", "1 2")
    frame = pd.DataFrame({"file": ["p00.png", "p01.png"], "kg": [1.125, "2,5"]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    source = _open("numbers", source="csv", labels=str(tmp_path / "a.xlsx"), decimal="comma")
    assert source.targets.ravel().tolist() == [1.125, 2.5]


def test_masks_are_not_taken_for_their_photos(tmp_path):
    masks = tmp_path / "annotations/trimaps"
    masks.mkdir(parents=True)
    (tmp_path / "images").mkdir()
    for name in "ab":
        picture(0).save(tmp_path / f"images/{name}.jpg")
        Image.fromarray(np.eye(20, 24, dtype=np.uint8) + 1).save(masks / f"{name}.png")
    (labels := tmp_path / "annotations/list.txt").write_text("a cat\nb dog\n")
    options = {"source": "csv", "labels": str(labels)}
    with pytest.raises(UserError, match=r"look like masks.*images/a\.jpg, set data\.root"):
        _open(**options)
    assert "look like masks" in _open(root=str(masks), **options).warnings[0]
    expected = {"images/a.jpg": "cat", "images/b.jpg": "dog"}
    assert _labels(_open(root=str(tmp_path), **options)) == expected
    labels.write_text("a.jpg cat\na.png cat\nb.jpg dog\nb.png dog\n")
    source = _open(root=str(tmp_path), **options)
    assert (_labels(source), source.warnings[0][:16]) == (expected, "Left out 2 masks")


@pytest.mark.parametrize("name", ["{}/photos/new/0-2-00.png", "photos/new/0-2-00.png", "0-2-00"])
def test_rows_of_more_labels_are_trained_on_in_an_excluded_folder(tmp_path, name):
    root = make_photos(tmp_path / "photos", {"blue": 2, "red": 2, "new": 2})
    (sheet := tmp_path / "more.csv").write_text(f"file,label\n{name.format(tmp_path)},red\n")
    source = _open(source="folder", root=str(root), exclude=["new"], more_labels=str(sheet))
    assert (len(source), _labels(source)["new/0-2-00.png"]) == (5, "red")
    assert "1 of those fit data.exclude" in source.notes[-1]


def test_the_rows_that_exclude_takes_from_a_label_file_are_counted(write):
    source = _open(exclude=["p02.*"], **write("label", "a b a"))
    assert "Left out 1 labelled row by data.exclude." in source.notes
