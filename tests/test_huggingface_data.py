"""Real Parquet and WebDataset shards, through the datasets library."""

import io
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import load
from support.runs import assert_same_weights

from finetune_app.core.errors import UserError

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
os.environ["HF_DATASETS_OFFLINE"] = "1"  # read when the library is imported
datasets = pytest.importorskip("datasets")

CLASSES = ["red", "green", "blue"]


def _rows(photos, split):
    for number, path in enumerate(sorted((photos / split).rglob("*.png"))):
        yield {
            "image": {"bytes": path.read_bytes(), "path": path.name},
            "label": CLASSES.index(path.parent.name),
            "tags": [path.parent.name] + ["odd"] * (number % 2),
            "mass": number / 2,
            "sender_id": number // 4,
        }


@pytest.fixture(scope="module")
def parquet(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for split in ("train", "val"):
        rows = datasets.Dataset.from_list(list(_rows(photos, split)))
        rows = rows.cast_column("image", datasets.Image())
        rows = rows.cast_column("label", datasets.ClassLabel(names=CLASSES))
        for shard in range(2):
            rows.shard(2, shard).to_parquet(folder / f"{split}-{shard}.parquet")
    return {"source": "huggingface", "name": str(folder)}


def _write_tars(photos, folder):
    folder.mkdir()
    for split in ("train", "val"):
        with tarfile.open(folder / f"{split}-0.tar", "w") as shard:
            for number, row in enumerate(_rows(photos, split)):
                notes = json.dumps({"label": CLASSES[row["label"]]}).encode()
                for extension, content in (("png", row["image"]["bytes"]), ("json", notes)):
                    member = tarfile.TarInfo(f"{number}.{extension}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return {"source": "huggingface", "name": str(folder)}


def test_shards_give_what_the_folders_do(parquet, photos, tmp_path):
    expected, everything = load(tmp_path, source="folder", root=str(photos)), np.arange(61)
    for options in (parquet, _write_tars(photos, tmp_path / "tars")):
        found = load(tmp_path, **options)
        assert (found.classes, found.warnings) == (expected.classes, [])
        assert np.array_equal(found.targets, expected.targets)
        assert np.array_equal(found.splits["validation"], expected.splits["validation"])
        assert torch.equal(found.images.read(everything), expected.images.read(everything))
    assert found.name(49) == "validation/1/1.png"


@pytest.mark.parametrize("inside", ["", "train"])
def test_class_and_split_folders_inside_an_archive_are_read(photos, tmp_path, inside):
    shutil.make_archive(tmp_path / "upload/images", "zip", photos / inside)
    expected = load(tmp_path, source="folder", root=str(photos / inside))
    found = load(tmp_path, source="huggingface", name=str(tmp_path / "upload"))
    every = np.arange(len(expected.source))
    rows = {found.name(row).split("/", 2)[2]: row for row in every}
    order = np.array([rows[expected.name(row)] for row in every])
    assert np.array_equal(found.targets[order], expected.targets)
    assert np.array_equal(found.source.splits[order], expected.source.splits)
    assert torch.equal(found.images.read(order), expected.images.read(every))


def _shown(dataset):
    return dataset.images.read(np.arange(len(dataset.source)))


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_slice_has_its_own_images(parquet, tmp_path, in_memory):
    whole = _shown(load(tmp_path, **parquet))
    for split, rows in (
        ("train[:24]", [*range(24)]),
        ("train[24:]", [*range(24, 48)]),
        ("train[12:24]+train[:12]", [*range(12, 24), *range(12)]),
    ):
        dataset = load(tmp_path, args={"split": split, "keep_in_memory": in_memory}, **parquet)
        assert torch.equal(_shown(dataset), whole[rows])


@pytest.mark.parametrize(
    "held", ["in a folder's shard", "in a named shard", "in memory", "by path"]
)
def test_an_image_that_is_replaced_with_its_size_and_mtime_is_read_anew(tmp_path, held):
    shard = tmp_path / "shards/train.parquet"
    files = [tmp_path / f"{number}.bmp" for number in range(6)]
    args = {"data_files": str(shard)} if held == "in a named shard" else {}
    args["keep_in_memory"] = held == "in memory"
    name = "parquet" if "data_files" in args else str(shard.parent)
    for level in (0, 100):
        for number, file in enumerate(files):
            Image.new("L", (16, 16), level + 15 * number).save(file)
        cells = [
            {"bytes": None if held == "by path" else file.read_bytes(), "path": str(file)}
            for file in files
        ]
        if not (held == "by path" and level):
            rows = datasets.Dataset.from_dict({"image": cells, "label": ["a", "b"] * 3})
            rows.to_parquet(shard)
        for path in (shard, *files) if held != "by path" else files:
            os.utime(path, (1, 1))
        dataset = load(tmp_path, source="huggingface", name=name, args=args)
        assert _shown(dataset)[:, 0, 0, 0].tolist() == list(range(level, level + 90, 15))


def test_lists_measurements_and_groups(parquet, tmp_path):
    several = load(tmp_path, "several", label_column="tags", **parquet)
    assert [several.source.label(index) for index in (0, 47)] == ["blue", "odd, red"]
    numbers = load(tmp_path, "numbers", group_column="sender_id", **parquet)
    assert (numbers.classes, numbers.targets[:3, 0].tolist()) == (["mass"], [0, 0.5, 1])
    assert numbers.warnings[0].startswith("13 validation images are left out")


def _one_shard(photos, folder, **columns):
    rows = datasets.Dataset.from_list(list(_rows(photos, "train")))
    for name, cell in columns.items():
        rows = rows.add_column(name, list(map(cell, range(len(rows)))))
    rows.cast_column("image", datasets.Image()).to_parquet(folder / "shards" / "all.parquet")
    return {"source": "huggingface", "name": str(folder / "shards")}


@pytest.mark.parametrize(("column", "tested"), [(None, 12), ("part", 12), ("none", 0)])
def test_a_column_of_splits_keeps_test_rows_out_of_training(photos, tmp_path, column, tested):
    shard = _one_shard(photos, tmp_path, part=lambda row: "train" if row % 4 else "test")
    dataset = load(tmp_path, split_column=column, **shard)
    assert dataset.splits["test"].tolist() == list(range(0, 4 * tested, 4))


@pytest.mark.parametrize(
    "columns",
    [
        {"is_valid": lambda row: row % 4 == 0},
        {"origin": lambda _: "train", "split": lambda row: "train" if row % 4 else "val"},
    ],
)
def test_a_column_of_splits_is_found_by_its_name(photos, tmp_path, columns):
    dataset = load(tmp_path, **_one_shard(photos, tmp_path, **columns))
    assert dataset.splits["validation"].tolist() == list(range(0, 48, 4))


def test_a_stray_split_is_refused_and_a_column_of_origins_is_not(photos, tmp_path):
    stray = _one_shard(photos, tmp_path / "a", split=lambda row: ["train", "tset"][row % 2])
    with pytest.raises(UserError, match="'tset' in the column split"):
        load(tmp_path, **stray)
    origins = _one_shard(photos, tmp_path / "b", dataset=lambda row: ["coco", "voc"][row % 2])
    assert len(load(tmp_path, **origins).source) == 48


def test_labels_may_be_a_column_vector(photos, tmp_path):
    shard = _one_shard(photos, tmp_path, grade=lambda row: [row % 2], kg=lambda row: [row / 8])
    assert load(tmp_path, label_column="grade", **shard).source.classes == ["0", "1"]
    numbers = load(tmp_path, "numbers", label_column="kg", **shard)
    assert numbers.targets[:, 0].tolist() == [row / 8 for row in range(48)]


def test_two_spellings_of_a_group_are_one(photos, tmp_path):
    shard = _one_shard(photos, tmp_path, patient=lambda row: f"p{row // 4}" + " " * (row % 2))
    groups = load(tmp_path, group_column="patient", **shard).source.groups
    assert groups.codes.tolist() == [row // 4 for row in range(48)]


@pytest.mark.parametrize("code", ["-999", "-999.9"])
def test_a_number_that_stands_for_no_measurement_is_ignored(photos, tmp_path, code):
    shard = _one_shard(photos, tmp_path, depth=lambda row: np.float32(row / 2 if row % 4 else code))
    dataset = load(tmp_path, "numbers", label_column="depth", ignore_labels=[code], **shard)
    assert dataset.targets[:, 0].tolist() == [row / 2 for row in range(48) if row % 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "tags"}, "task=multi_label"),
        ({"label_column": "mass"}, "task=regression"),
        ({"label_column": "kind"}, "kind is not one of label, tags"),
        ({"file_column": "mass"}, "image could hold the images"),
    ],
)
def test_a_wrong_column_is_named(parquet, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **parquet, **options)


def test_a_broken_shard_gives_one_message(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/train-0.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(UserError, match="Cannot load the data set"):
        load(tmp_path, source="huggingface", name=str(tmp_path / "shards"))


@pytest.mark.slow
def test_a_lazy_run_with_a_bad_image_resumes_on_another_number_of_ranks(runs, two_ranks):
    rows = list(_rows(runs.photos, "train"))
    rows[5]["image"]["bytes"] = b"not an image"
    (runs.folder / "shards").mkdir()
    datasets.Dataset.from_list(rows).to_parquet(runs.folder / "shards/train.parquet")
    choices = (
        *("data=huggingface", f"data.name={runs.folder / 'shards'}", "data.root=null"),
        *("data.decode=lazy", "data.skip_unreadable=true", "optim=sgd"),
    )
    whole = runs.train("whole", *choices)
    runs.train("parts", *choices, "run.max_steps=6", on=two_ranks, environment=OFFLINE)
    assert_same_weights(runs.train("parts", *choices).final_weights(), whole.final_weights(), 1e-5)
