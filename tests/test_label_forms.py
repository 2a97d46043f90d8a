"""Samples written in any supported form read back as the same samples."""

import csv
import io
import json
import random
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from support.datasets import KINDS

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.sources import open_source
from finetune_app.data.sources.frames import save_frame

IDS = [f"{number:04}" for number in (0, 1, 2, 3, 7, 12, 40, 305, 999, 1000, 2048, 7001)]
CLASSES = ["cat", "café", "sea lion"]
NAMES = {
    "path": "pics/{}.png".format,
    "name": "{}.png".format,
    "id": str,
    "id without zeros": lambda id: str(int(id)),
    "id as a float": lambda id: str(float(id)),
    "Windows": "C:\\my data\\pics\\{}.PNG".format,
    "another extension": "pics/{}.jpg".format,
    "upload": "/data/upload/3/8f3a2b1c-{}.png".format,
    "local file": "/data/local-files/?d=pics%2F{}.png".format,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return _touch(tmp_path_factory.mktemp("root"), *(f"pics/{id}.png" for id in IDS))


def _touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def _read(path, kind="one", **options):
    config = Config(data=DataConfig("csv", labels=str(path), **options))
    return open_source(config, World(), KINDS[kind])


def _text(folder, content, kind="one", **options):
    (folder / "labels.csv").write_text(content, "utf-8")
    return _read(folder / "labels.csv", kind, **options)


def _pairs(source):
    return {source.name(index): source.label(index) for index in range(len(source))}


def _draw_labels(draw, kind, is_studio):
    """The targets for `CLASSES`, and the columns that say them. The first rows have every class."""
    if kind == "numbers":
        targets = np.array([[draw.randint(-900, 90000) / 4 + 0.25 for _ in CLASSES] for _ in IDS])
        targets[0, 0] = 0.5  # which settles the decimal mark
    else:
        targets = np.eye(3)[[0, 1, 2, *draw.choices(range(3), k=len(IDS) - 3)]]
    if kind == "several":
        targets[3:] = np.maximum(targets[3:], [[draw.random() < 0.4 for _ in CLASSES]])
        targets[3] = 1
    lists = [np.compress(row, CLASSES).tolist() for row in targets]
    if kind != "numbers" and (is_studio or draw.random() < 0.6):
        joins = [json.dumps, str, "|".join, "; ".join, ",".join] if kind == "several" else ["".join]
        return targets, {"label": lists if is_studio else list(map(draw.choice(joins), lists))}

    unknown = draw.choice(["NA", "", "nan", "#N/A"])
    if kind == "numbers":
        forms = [str, lambda v: str(v).replace(".", ","), "{:,}".format, "{} kg".format]
        write = str if is_studio else draw.choice(forms)
    else:
        marks = [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("no", "yes"), ("", "x")]
        no, yes = draw.choice([*marks, ("-1", "1")])
        unknown = draw.choice([unknown or "NA", "-1"]) if no in ("", "0", "0.0") else unknown
        unknown, write = unknown if no else "NA", lambda flag: yes if flag else no
    for row in draw.sample(range(4, len(IDS)), 0 if kind == "one" else draw.choice([0, 2])):
        targets[row, (targets[row].argmax() + 1) % 3] = np.nan
    cells = [[unknown if np.isnan(v) else write(v) for v in own] for own in targets.T.tolist()]
    return targets, dict(zip(CLASSES, cells, strict=True))


def _as_text(draw, columns, may_lack_header):
    """The bytes, and the options that they need."""
    delimiter = draw.choice(",;\t| ")
    header, rows = list(columns), [list(row) for row in zip(*columns.values(), strict=True)]
    if delimiter == " " and any("" in row for row in rows):
        delimiter = "\t"
    start = draw.choice(["plain", "title", "index", "short header", "no header"])
    if start in ("index", "short header") and all(row[-1] for row in rows):
        rows = [[number, *row] for number, row in enumerate(rows, draw.choice([0, 1]))]
        header = ["index"] * (start == "index") + header
    above = [["Export of 3 May"], []] * (start == "title")
    above += [] if start == "no header" and may_lack_header else [header]
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    ending, text = draw.choice(["\n", "\r\n", "\r"]), io.StringIO()
    table = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    table.writerows([*above, *rows])
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
    return text.getvalue().encode(encoding), {"encoding": encoding} if encoding == "cp1252" else {}


def _as_studio(form, files, labels):
    """Label Studio's JSON, JSON-MIN and CSV, as its documentation describes them."""
    tasks, rows = [], []
    for at, file in enumerate(files):
        results, row = [], {"image": file, "id": at + 1}
        for name, cells in labels.items():
            if name == "label":
                name, kind, value = "animal", "choices", {"choices": cells[at]}
                row[name] = cells[at][0] if len(cells[at]) == 1 else value
            elif cells[at][-1:].isdigit():
                kind, value = "number", {"number": float(cells[at])}
                row[name] = [value]
            else:
                continue
            results.append({"from_name": name, "to_name": "image", "type": kind, "value": value})
        skipped = {"was_cancelled": True, "result": []}
        annotations = [skipped] * (at % 2) + [{"was_cancelled": False, "result": results}]
        tasks.append({"id": at + 1, "data": {"image": file}, "annotations": annotations})
        own = {"annotator": 1, "annotation_id": 2 * at, "lead_time": at + 0.5}
        rows.append(row | own | dict.fromkeys(["created_at", "updated_at"], "2025-05-03T10:00Z"))
    if form != "Label Studio CSV":
        return json.dumps(rows if form.endswith("MIN") else tasks).encode()
    frame = pd.DataFrame(rows).map(lambda v: json.dumps(v) if isinstance(v, dict | list) else v)
    return frame.sort_index(axis=1).to_csv(index=False).encode()


FORMS = {
    "text": 150,
    **dict.fromkeys(["workbook", "JSON lines", "JSON list", "DataFrame"], 10),
    **dict.fromkeys(["Label Studio JSON", "Label Studio JSON-MIN", "Label Studio CSV"], 15),
}


@pytest.mark.parametrize("kind", ["one", "several", "numbers"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(root, tmp_path, form, kind):
    for seed in range(FORMS[form]):
        draw, is_studio = random.Random(f"{form} {kind} {seed}"), "Studio" in form
        ids, name = draw.sample(IDS, len(IDS)), NAMES[draw.choice(list(NAMES))]
        targets, labels = _draw_labels(draw, kind, is_studio)
        splits = [0] * len(ids)
        columns = {draw.choice(["file", "Image_ID", "id_code"]): list(map(name, ids)), **labels}
        if not is_studio and draw.random() < 0.5:
            splits[4:] = draw.choices(range(3), k=len(ids) - 4)
            columns["split"] = [("train", "val", "Test")[split] for split in splits]
        path, options, frame = tmp_path / "labels.txt", {}, pd.DataFrame(columns)
        if is_studio:
            path.write_bytes(_as_studio(form, list(map(name, ids)), labels))
        elif form == "text":
            content, options = _as_text(draw, columns, "label" in labels)
            path.write_bytes(content)
        elif form == "workbook":
            frame.to_excel(path := tmp_path / "labels.xlsx", index=draw.random() < 0.5)
        elif form == "DataFrame":
            path = save_frame(frame.replace("", None), tmp_path)
        else:
            frame.to_json(path, orient="records", lines=form == "JSON lines")

        where = f"seed {seed}: {path.read_bytes()[:400]}"
        try:
            source = _read(path, kind, root=str(root), **options)
        except UserError as error:
            pytest.fail(f"{error}\n{where}")
        order = np.argsort(ids)
        found = np.eye(3)[source.targets] if kind == "one" else source.targets
        assert sorted(source.classes) == sorted(CLASSES), where
        assert list(_pairs(source)) == [f"pics/{id}.png" for id in IDS], where
        assert source.splits.tolist() == np.take(splits, order).tolist(), where
        found = found[:, list(map(source.classes.index, CLASSES))]
        np.testing.assert_array_equal(found, targets[order], where)


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-le", "utf-16-be", "shift-jis"])
def test_an_encoding_that_is_not_stated_is_right_or_refused(root, tmp_path, encoding):
    label = "猫" if encoding == "shift-jis" else "café"
    path = tmp_path / "labels.csv"
    path.write_bytes(f"file,label\n0000,{label}\n0001,dog\n".encode(encoding))
    if not encoding.startswith("utf"):
        with pytest.raises(UserError, match=r"data\.encoding"):
            _read(path, root=str(root))
    options = {} if encoding.startswith("utf") else {"encoding": encoding}
    assert list(_pairs(_read(path, root=str(root), **options)).values()) == [label, "dog"]


@pytest.mark.parametrize(
    ("files", "content"),
    [
        # Row numbers and grades fit these files too.
        (["0.png", "1.png"], ",scan,label\n0,1,1\n1,0,0\n"),
        (["0.png", "1.png"], "id,picture_file,label\n0,1.png,1\n1,0.png,0\n"),
        (["a.png", "b.png"], "name,key,label\nRex,a,0\nTom,b,1\n"),
        (["a.png", "b.png"], "url,code,label\nhttp://x/9.jpg,a,0\nhttp://x/8.jpg,b,1\n"),
        (["a.png", "b.png"], "stem,relative,label\na,a.png,0\nb,b.png,1\n"),
        (["IMG_0007.jpg", "IMG_0017.jpg"], "id,label\n7,0\n17,1\n"),
        (["img7.jpg", "img8.jpg"], "id,label\n7,0\n8,1\n"),
        (["5f-a.jpg", "9c-b.jpg"], "file,label\na.jpg,0\nb.jpg,1\n"),
        (["007.png", "7.png"], "id,label\n007,0\n7,1\n"),
        (["x/1.png", "y/1.png"], "file,label\nx/1.tif,0\ny/1.tif,1\n"),
        (["a (1).png", "a (2).png"], "image,label\n/data/upload/1/f0-a_1.png,0\nf1-a_2.png,1\n"),
        (["a b.png", "c.png"], f"file,label\ns3://x/{quote('a b')}.png?k=1,0\ns3://x/c.png?k=2,1"),
    ],
)
def test_the_column_and_the_names_that_fit_the_disk_are_found(tmp_path, files, content):
    assert _pairs(_text(_touch(tmp_path, *files), content)) == dict(zip(files, "01", strict=True))


@pytest.mark.parametrize(
    ("files", "content", "message"),
    [
        (["a_7.png", "b_7.png", "a_8.png"], "id,label\n7,0\n8,1\n", "could be a_7.png or b_7.png"),
        (["07.png", "007.png", "8.png"], "id,label\n7,0\n8,1\n", "could be 007.png or 07.png"),
        (["a.png", "b.png"], "left,right,label\na,b,0\nb,a,1\n", "'left' and 'right' could each"),
        (["0.png", "1.png"], "n,file,label\n0,a.png,0\n1,b.png,1\n", "fit no image"),
        (["test/1.png", "test/2.png"], "file,label\ntrain/1.png,0\ntrain/2.png,1\n", "fit no"),
        (["a.png", "b.png", "old_c.png"], "file,label\na,0\nb,1\nc,1\n", r"(?s)c \(line 4.*old_c"),
        (["123456789012.png", "5.png"], "id,label\n1.23457E+11,0\n5,1\n", "123456789012.png"),
        (["a.nef", "b.nef"], "id,label\na,0\nb,1\n", r"2 \.nef"),
    ],
)
def test_no_image_is_guessed_and_none_that_may_be_there_is_to_be_skipped(
    tmp_path, files, content, message
):
    with pytest.raises(UserError, match=message) as refusal:
        _text(_touch(tmp_path, *files), content)
    assert "skip_unreadable" not in str(refusal.value)


def test_label_studio_gives_the_annotation_and_nothing_else(root, tmp_path):
    def task(id, *answers):
        results = (
            {"from_name": "kind", "type": "choices", "value": {"choices": [a]}} for a in answers
        )
        annotations = [{"result": [result]} for result in results]
        return {"data": {"image": f"{id}.png", "label": "imported"}, "annotations": annotations}

    tasks = [task("0000", "cat", "cat"), task("0001", "dog"), task("0002")]
    source = _text(tmp_path, json.dumps(tasks), root=str(root))
    assert _pairs(source) == {"pics/0000.png": "cat", "pics/0001.png": "dog"}
    with pytest.raises(UserError, match=r"0003\.png: 'cat' .*'dog'"):
        _text(tmp_path, json.dumps([*tasks, task("0003", "cat", "dog")]), root=str(root))
    boxes = [{"image": "0000.png", "label": [{"x": 1, "y": 2, "rectanglelabels": ["cat"]}]}]
    with pytest.raises(UserError, match=r"line 1 has .* an object"):
        _text(tmp_path, json.dumps(boxes), "several", root=str(root))


UNKNOWN = np.nan


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("1,0 -1,1 ,1", {}, [[1, 0], [UNKNOWN, 1], [0, 1]]),  # CheXpert
        ("1,0 0,1 ,1", {}, [[1, 0], [0, 1], [UNKNOWN, 1]]),  # pandas
        ("1,0 0,1 ,1", {"empty_labels": "none"}, [[1, 0], [0, 1], [0, 1]]),
        ("1,0 -1,1 ,1", {"empty_labels": "unlabelled"}, [[1, 0], [UNKNOWN, 1], [UNKNOWN, 1]]),
        ("1,-1 -1,1 ,1", {}, [[1, 0], [0, 1], [UNKNOWN, 1]]),
        ("1,-1 ,1 ,1", {"empty_labels": "none"}, [[1, UNKNOWN], [0, 1], [0, 1]]),
        ("x, ?,x ,x", {}, [[1, 0], [UNKNOWN, 1], [0, 1]]),
        ("1,0 NA,NA 0,1", {}, [[1, 0], [0, 1]]),
    ],
)
def test_what_an_empty_flag_and_minus_one_mean(root, tmp_path, cells, options, expected):
    rows = "".join(map("{},{}\n".format, IDS, cells.split()))
    source = _text(tmp_path, f"file,a,b\n{rows}", "several", root=str(root), **options)
    np.testing.assert_array_equal(source.targets, expected)
    assert any("unknown cell" in note for note in source.notes) == np.isnan(expected).any()


@pytest.mark.parametrize(
    ("kind", "header", "cells", "message"),
    [
        ("several", "a,b", "1,0 ,1 1,", r"1 flags say no and 2 are empty.*data\.empty_labels"),
        ("several", "a,b", "1,NA NA,1", "never say no"),
        ("one", "label", "0 1 -1.0", r"data\.ignore_labels=\[-1\.0\].*plain_labels"),
    ],
)
def test_cells_with_two_readings_are_asked_about(root, tmp_path, kind, header, cells, message):
    rows = "".join(map("{},{}\n".format, IDS, cells.split()))
    with pytest.raises(UserError, match=message):
        _text(tmp_path, f"file,{header}\n{rows}", kind, root=str(root))


def test_na_among_numbers_is_no_class_and_a_vector_may_have_gaps(root, tmp_path):
    assert _text(tmp_path, "id,label\n0,0\n1,NA\n2,1\n", root=str(root)).classes == ["0", "1"]
    vectors = _text(tmp_path, "id;tags\n0;[1, -1]\n1;[0, 1]\n", "several", root=str(root))
    np.testing.assert_array_equal(vectors.targets, [[1, UNKNOWN], [0, 1]])
