"""Label files as spreadsheets and scripts save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.photos import picture
from support.runs import assert_same_weights

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.readers import read_label_file
from finetune_app.data.sources import open_source

CLEAN = "file,label\npics/001.png,007\npics/b c.png,None\npics/é.png,café\n"
EXPECTED = [("pics/001.png", "007"), ("pics/b c.png", "None"), ("pics/é.png", "café")]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pics").mkdir()
    for name, _ in EXPECTED:
        picture(0).save(tmp_path / name)

    def read(content, **options):
        (tmp_path / "labels.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        config = DataConfig("csv", labels=str(tmp_path / "labels.csv"), **options)
        return open_source(Config(data=config), World())

    return read


def _pairs(source):
    return [(source.name(index), source.label(index)) for index in range(len(source))]


def _with_column(header, *cells, first=False):
    rows = zip(CLEAN.splitlines(), (header, *cells), strict=True)
    return "".join(f"{new},{row}\n" if first else f"{row},{new}\n" for row, new in rows)


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n,\n" + CLEAN.replace("\n", "\n\n , \n"),
    "title rows": "Labels, checked; May\nexported,\n\n" + CLEAN.replace(",", ";"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "unnamed index": _with_column("", 0, 1, 2, first=True),
    "id index": _with_column("id", 1, 2, 3, first=True),
    "extra column": _with_column("notes", "", '"a, b"', "x"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "other headers": CLEAN.replace("file,label", "Image_ID,CLASS NAME"),
    "spaces": CLEAN.replace(",", " ,  ").replace("\n", " \n"),
    "quotes": CLEAN.replace(",007", ', "007"'),
    "backslashes": CLEAN.replace("pics/", ".\\pics\\"),
    "another computer's paths": CLEAN.replace("pics/", "C:\\Users\\me\\pics\\"),
    "no extension": CLEAN.replace(".png", ""),
    "bare ids": CLEAN.replace(".png", "").replace("pics/", ""),
    "extension in capitals": CLEAN.replace(".png", ".PNG"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "no header": CLEAN.partition("\n")[2],
    "bare ids and no header": CLEAN.replace(".png", "").replace("pics/", "").partition("\n")[2],
    "aligned by spaces": CLEAN.replace(",", "    "),
    "one space and no header": CLEAN.partition("\n")[2].replace(",", " "),
    "an unusual file header": CLEAN.replace("file", "Bild"),
    "invisible characters": CLEAN + "001,\u202a007\xa0\nb c,No\u200bne\0\n",
    "JSON lines": "".join(json.dumps({"file_name": f, "label": c}) + "\n" for f, c in EXPECTED),
    "a JSON list": json.dumps([{"id": 1, "image": f, "class": c} for f, c in EXPECTED], indent=1),
    "one-hot": "file,007,None,café\npics/001.png,1,0,0\npics/b c.png,0,1,0\npics/é.png,0,0,1\n",
    "two files joined": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(read, form):
    assert _pairs(read(FORMS[form])) == EXPECTED


def test_the_split_column(read, tmp_path):
    picture(1).save(tmp_path / "pics/z.png")
    content = "file,label,{}\n001,a,{}\nb c,b,{}\nz,a,{}\né,b,{}\n"
    assert list(read(content.format("is_valid", "False", 0, "TRUE", 1)).splits) == [0, 0, 1, 1]
    source = read(content.format("Split", "TRAIN", "train", " valid", "test"))
    assert list(source.splits) == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), r"data\.encoding", {"encoding": "cp1252"}),
        (
            CLEAN.replace(",None", ",None\nlost,"),
            r"data\.empty_labels",
            {"empty_labels": "unlabelled"},
        ),
        (
            _with_column("Ort", "a", "b", "c").replace("label", "Art"),
            r"Art, Ort.*data\.label_column",
            {"label_column": "art"},
        ),
        (
            _with_column("category", "a", "b", "c"),
            r"'label' and 'category'.*data\.label_column",
            {"label_column": "label"},
        ),
        (_with_column("set", 1, 2, 3), r"line 2 has '1'.*split_column", {"split_column": "none"}),
        (CLEAN + "lost.png,None\n", r"lost\.png \(line 5\)", {"skip_unreadable": True}),
    ],
    ids=range(6),
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, message, remedy):
    with pytest.raises(UserError, match=message):
        read(content)
    assert _pairs(read(content, **remedy)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (CLEAN + "001,dog\n", "'007' in train on line 2, 'dog' in train on line 5"),
        (CLEAN.replace(",None", ","), "no label, the first on line 3"),
        (CLEAN.replace(",None", ",cat, dog"), "line 3 has 3 cells"),
        (CLEAN.replace("None", "Café"), "differ only in letter case"),
        (CLEAN.replace("pics/001", "other/001"), r"other/001\.png \(line 2\)"),
        (CLEAN.replace(",007", ',"007'), "(?s)line 2.*quote"),
    ],
)
def test_a_faulty_file_names_the_line(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_an_id_that_fits_two_files_is_refused(read, tmp_path):
    picture(1).save(tmp_path / "pics/001.jpg")
    with pytest.raises(UserError, match=r"could be pics/001\.jpg or pics/001\.png"):
        read(FORMS["bare ids"])
    assert "1 image that" in read(CLEAN).warnings[0]


def test_a_linked_root_takes_real_paths_and_other_formats_are_counted(read, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "pics")
    (tmp_path / "pics/camera.nef").touch()
    source = read(CLEAN.replace("pics/", f"{tmp_path}/pics/"), root=str(tmp_path / "link"))
    assert _pairs(source) == [(name.removeprefix("pics/"), label) for name, label in EXPECTED]
    (tmp_path / "link").unlink()
    assert "1 .nef" in read(CLEAN).warnings[-1]
    (tmp_path / "pics/camera.nef").unlink()
    assert read(CLEAN).warnings == []


cells = st.text("ab 0,;\t\"'=é", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("file", "label"), *rows])
    path = tmp_path_factory.getbasetemp() / "drawn.csv"
    path.write_bytes(text.getvalue().encode())
    frame = read_label_file(path, DataConfig(), [lambda _: []])
    assert list(frame.itertuples(index=False, name=None)) == rows


def test_a_reader_gives_text_under_the_line_numbers(tmp_path):
    (tmp_path / "labels.csv").write_text("Export\n\nfile,label,note\na.png,007\n\nb.png,1.0,x\n")
    frame = read_label_file(tmp_path / "labels.csv", DataConfig(), [lambda _: []])
    assert frame.to_dict("index") == {
        4: {"file": "a.png", "label": "007", "note": ""},
        6: {"file": "b.png", "label": "1.0", "note": "x"},
    }


def test_a_label_file_trains_the_same_model_as_the_folders(runs):
    paths = [path.relative_to(runs.photos) for path in runs.photos.rglob("*.png")]
    lines = ["id;class;split", *(f"{p.stem};{p.parts[1]};{p.parts[0]}" for p in paths)]
    (runs.folder / "labels.csv").write_text("\n".join(lines))
    listed = runs.train("listed", "data=csv", f"data.labels={runs.folder / 'labels.csv'}")
    assert_same_weights(listed.final_weights(), runs.train("folders").final_weights())


def test_each_split_may_have_its_own_file_and_the_same_names(tmp_path):
    paths = {}
    for key, split in (
        ("labels", "train"),
        ("validation_labels", "valid"),
        ("test_labels", "test"),
    ):
        (tmp_path / split).mkdir()
        for number in range(2):
            picture(number).save(tmp_path / split / f"{number}.png")
        rows = "0,dog\n1,cat" if split == "train" else "0,cat\n1,"
        paths[key] = str(tmp_path / f"{split}.csv")
        Path(paths[key]).write_text(f"id,label\n{rows}" + "dog" * (split == "valid"))
    source = open_source(Config(data=DataConfig("csv", **paths)), World())
    assert [(*pair, split) for pair, split in zip(_pairs(source), source.splits, strict=True)] == [
        ("test/0.png", "cat", 2),
        *(("train/0.png", "dog", 0), ("train/1.png", "cat", 0)),
        *(("valid/0.png", "cat", 1), ("valid/1.png", "dog", 1)),
    ]
    assert source.warnings == ["Left out 1 image whose label is empty or unknown."]


def test_ignored_labels_and_excluded_files_draw_no_warning(read, tmp_path):
    picture(1).save(tmp_path / "pics/unsure.png")
    content = CLEAN + "pics/unsure.png,Not sure\npics/lost.png,Skip\npics/old.jpg,None\n5,None\n"
    picture(2).save(tmp_path / "pics/5.jpg")
    source = read(content, ignore_labels=["Not sure", "Skip"], exclude=["*.jpg"])
    assert (_pairs(source), source.warnings) == (EXPECTED, [])


def test_a_wrong_root_is_named_even_where_files_may_be_skipped(read, tmp_path):
    (tmp_path / "other").mkdir()
    with pytest.raises(UserError, match=r"(?s)3 row.*fit no image.*data\.root"):
        read(CLEAN, root=str(tmp_path / "other"), skip_unreadable=True)


def test_too_many_lines_are_refused(read):
    with pytest.raises(UserError, match="limit is 20,000,000"):
        read(CLEAN + "\n" * 20_000_000)
