"""Label files as spreadsheets and scripts save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.photos import picture
from support.runs import assert_same_weights

from finetune_app.config import Config, DataConfig
from finetune_app.data.label_table import read_label_table
from finetune_app.data.sources import open_source
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World

CLEAN = "file,label\npics/001.png,007\npics/b c.png,NA\npics/é.png,café\n"
EXPECTED = [("pics/001.png", "007"), ("pics/b c.png", "NA"), ("pics/é.png", "café")]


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
        return open_source(Config(data=config), World()).listing

    return read


def _pairs(listing):
    return [(sample.name, sample.label) for sample in listing.samples]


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
    "two files joined": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(read, form):
    assert _pairs(read(FORMS[form])) == EXPECTED


def test_the_split_column(read):
    listing = read(_with_column("is_valid", "False", "TRUE", 0))
    assert [sample.split for sample in listing.samples] == ["train", "validation", "train"]
    listing = read(_with_column("Split", "TRAIN", " valid", "test"))
    assert [sample.split for sample in listing.samples] == ["train", "validation", "test"]


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), r"data\.encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), r"data\.encoding", {"encoding": "utf-16"}),
        (CLEAN.partition("\n")[2], r"data\.header=false", {"header": False}),
        (CLEAN.replace("label", "Art"), r"'Art'.*data\.label_column", {"label_column": "art"}),
        (
            _with_column("category", "a", "b", "c"),
            r"'label' and 'category'.*data\.label_column",
            {"label_column": "label"},
        ),
        (_with_column("set", 1, 2, 3), r"line 2 is '1'.*split_column", {"split_column": "none"}),
        (CLEAN + "lost.png,NA\n", r"lost\.png \(line 5\)", {"skip_unreadable": True}),
    ],
    ids=range(7),
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, message, remedy):
    with pytest.raises(UserError, match=message):
        read(content)
    assert _pairs(read(content, **remedy)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("id,name,label\n1,001.png,a\n", "'id' and 'name' could each be"),
        (CLEAN + "001,dog\n", "'007' in train on line 2, 'dog' in train on line 5"),
        (CLEAN.replace(",NA", ","), "line 3 has no label"),
        (CLEAN.replace(",NA", ",cat, dog"), "line 3 has 3 cells"),
        (CLEAN.replace("NA", "Café"), "differ only in letter case"),
        (CLEAN.replace("pics/001", "other/001"), r"other/001\.png \(line 2\)"),
        (CLEAN.replace(",007", ',"007'), "line 2.*quote"),
    ],
)
def test_a_faulty_file_names_the_line(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_an_id_that_fits_two_files_is_refused(read, tmp_path):
    picture(1).save(tmp_path / "pics/001.jpg")
    with pytest.raises(UserError, match=r"could be pics/001\.jpg or pics/001\.png"):
        read(FORMS["bare ids"])
    assert "1 image(s) that" in read(CLEAN).warnings[0]


def test_a_linked_root_takes_real_paths_and_other_formats_are_counted(read, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "pics")
    (tmp_path / "pics/phone.heic").touch()
    listing = read(CLEAN.replace("pics/", f"{tmp_path}/pics/"), root=str(tmp_path / "link"))
    assert _pairs(listing) == [(name.removeprefix("pics/"), label) for name, label in EXPECTED]
    assert "1 .heic" in listing.warnings[0]
    (tmp_path / "pics/phone.heic").unlink()
    (tmp_path / "link").unlink()
    assert read(CLEAN).warnings == []


cells = st.text("ab 0,;\t\"'=é", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("file", "label"), *rows])
    path = tmp_path_factory.getbasetemp() / "drawn.csv"
    path.write_bytes(text.getvalue().encode())
    assert [(row.file, row.label) for row in read_label_table(path, DataConfig())] == rows


def test_a_label_file_trains_the_same_model_as_the_folders(runs):
    paths = [path.relative_to(runs.photos) for path in runs.photos.rglob("*.png")]
    lines = ["id;class;split", *(f"{p.stem};{p.parts[1]};{p.parts[0]}" for p in paths)]
    (runs.folder / "labels.csv").write_text("\n".join(lines))
    listed = runs.train("listed", "data=csv", f"data.labels={runs.folder / 'labels.csv'}")
    assert_same_weights(listed.final_weights(), runs.train("folders").final_weights())
