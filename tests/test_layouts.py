"""Data sets as they are published: labels in file names, lists of paths, comments and archives."""

import json
import shutil
from zipfile import ZipFile

import pytest
from support.commands import command
from support.photos import make_photos, picture

from finetune_app import evaluate, load_model, predict
from finetune_app.cli.compose import compose
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.outputs import Numbers
from finetune_app.data.samples import SPLITS
from finetune_app.data.sources import open_source
from finetune_app.run.plan import open_data


def _save(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(root / name)
    return root


def _rows(source):
    splits = [SPLITS[code] for code in source.splits]
    return {source.name(i): (source.label(i), splits[i]) for i in range(len(source))}


def _folder(root, *kind, **keys):
    return open_source(Config(data=DataConfig("folder", str(root), **keys)), World(), *kind)


def _listed(root, text, **keys):
    (root / "list.txt").write_text(text)
    data = DataConfig("csv", labels=str(root / "list.txt"), **keys)
    return open_source(Config(data=data), World())


PETS = [f"{pet}.{number}.png" for pet in ("cat", "dog") for number in (0, 1)]


@pytest.mark.parametrize("keys", [{}, {"label_pattern": r"^(cat|dog)\."}])
@pytest.mark.parametrize("train", ["train", "train/train"])
def test_kaggles_pets_are_cats_and_dogs(tmp_path, keys, train):
    _save(tmp_path, *(f"{train}/{name}" for name in PETS), "test1/1.png", "test1/2.png")
    (tmp_path / "sampleSubmission.csv").write_text("id,label\n1,0\n")
    source = _folder(tmp_path, **keys)
    assert _rows(source) == {f"{train}/{name}": (name[:3], "train") for name in PETS}
    assert "Left out 2 images" in " ".join(source.warnings)


def test_split_folders_hold_under_a_pattern(tmp_path):
    _save(tmp_path, *(f"train/{name}" for name in PETS), "test1/dog.7.png", "val/cat.8.png")
    rows = _rows(_folder(_save(tmp_path, "figure_1.png")))
    assert "figure_1.png" not in rows
    assert rows["test1/dog.7.png"] == ("dog", "test")
    assert rows["val/cat.8.png"] == ("cat", "validation")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (PETS, "named for cat, dog.*data.label_pattern"),  # they could be two patients
        (["train/1.png", "train/2.png", "test1/3.png"], "data.label_pattern"),
        ([f"train/{camera}_{n}.png" for camera in ("IMG", "DSC") for n in "12"], "no train/ with"),
    ],
)
def test_names_that_may_be_no_labels_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        _folder(_save(tmp_path, *names))


def test_a_label_file_beside_them_outranks_the_names(tmp_path):
    _save(tmp_path, *(f"train/{name}" for name in PETS))
    (tmp_path / "train.csv").write_text("file,label\n")
    with pytest.raises(UserError, match="data=csv"):
        _folder(tmp_path)


def test_a_name_may_hold_a_measurement(tmp_path):
    _save(tmp_path, "25_0_a.png", "7_1_b.png", "61_0_c.png")
    source = _folder(tmp_path, Numbers, label_pattern=r"^(\d+)_")
    assert source.targets[:, 0].tolist() == [25, 61, 7]
    with pytest.raises(UserError, match=r"fits no file's name, such as 25_0_a\.png"):
        _folder(tmp_path, label_pattern="^(cat)")
    with pytest.raises(UserError, match="needs brackets"):
        DataConfig(label_pattern="cat|dog").check()


def test_a_model_from_names_is_scored_on_names_folders_and_label_files(runs, photos):
    flat = runs.folder / "flat"
    for split in ("train", "val"):
        (flat / split).mkdir(parents=True)
        for path in photos.glob(f"{split}/*/*"):
            shutil.copy(path, flat / split / f"{path.parent.name} x{path.name}")
    run = runs.train("run", f"data.root={flat}", r"data.label_pattern=^(red|green|blue) x")
    expected = run.summary["validation"]["confusion_matrix"]
    for labelled in (flat / "val", photos / "val"):
        assert evaluate(run.path, labelled)["confusion_matrix"] == expected
    # Somebody has sorted one image into another class, and added a class.
    sorted_anew = runs.folder / "sorted"
    _save(sorted_anew, "green/red x1.png", "green/2.png", "cyan/3.png", "cyan/4.png")
    assert evaluate(run.path, sorted_anew)["per_class"]["green"]["samples"] == 2
    words = "+experiment=update", f"model.weights={run.path}", f"data.root={sorted_anew}"
    classes = open_data(compose(words), World())[0].labels.present()
    assert (classes["cyan"], classes["green"]) == (2, 22)

    rows = "".join(f"{path},red\n" for path in (flat / "val").iterdir())
    (runs.folder / "all red.csv").write_text(f"file,label\n{rows}")
    assert evaluate(run.path, runs.folder / "all red.csv")["per_class"]["red"]["samples"] == 13


@pytest.mark.parametrize("extension", ["", ".png"])
def test_lists_of_paths_are_the_official_splits(tmp_path, extension):
    stems = [f"{dish}/{number}" for dish in ("apple pie", "soup") for number in (10, 11, 12)]
    _save(tmp_path / "images", *(f"{stem}.png" for stem in stems))
    (tmp_path / "test.txt").write_text("".join(f"{stem}{extension}\r\n" for stem in stems[::3]))
    train = "".join(f"{stem}{extension}\n" for stem in stems if stem not in stems[::3])
    source = _listed(tmp_path, train, test_labels=str(tmp_path / "test.txt"))
    assert _rows(source) == {
        f"images/{stem}.png": (stem[:-3], "test" if stem in stems[::3] else "train")
        for stem in stems
    }


@pytest.mark.parametrize(
    "text",
    [
        "train/a.png\ntest/b.png\n",
        "file,label\nx/c.png,\ny/d.png,\n",
        "x/c.png\nx/e.png\n",
        "file,species_id\nx/c.png,1\nx/e.png,2\ny/d.png,1\n",
    ],
)
def test_splits_and_empty_labels_give_no_classes(tmp_path, text):
    _save(tmp_path, "train/a.png", "test/b.png", "x/c.png", "y/d.png", "x/e.png")
    with pytest.raises(UserError, match="label"):
        _listed(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        '# Made by a tool, "v2\nfile,label\na.png,x\n# later, others\n#c.png,y\nb.png,y\n#\n',
        "# file,label\na.png,x\n# c.png,y\nb.png,y\n",
        "#exported\n#filename,size,label\na.png,3,x\nb.png,3,y\n",
        "#file,x,y\na.png,1,0\nb.png,0,1\n",
        "a.png x\n#c.png y\nb.png y\n",
        "#,file,label\n0,a.png,x\n1,b.png,y\n",
        "## two lines, of\n# comment\ta.png\na.png\tx\nb.png\ty\n",
        "#Image CLASS-ID (see below)\n#ID: 1:37\n#Class ids\na x\nb y\n",
        "# file label\na.png x\n# c.png y\nb.png y\n",
        'file,label,note\na.png,x,"two\n# lines"\nb.png,y,\n',
    ],
)
def test_comments_are_no_rows(tmp_path, text):
    _save(tmp_path, "a.png", "b.png", "c.png")
    assert _rows(_listed(tmp_path, text)) == {"a.png": ("x", "train"), "b.png": ("y", "train")}


def test_a_name_or_a_label_may_start_with_a_hash(tmp_path):
    _save(tmp_path, "#1.png", "1.png")
    by_name = _listed(tmp_path, "#1.png,x\n1.png,y\n")
    assert _rows(by_name) == {"#1.png": ("x", "train"), "1.png": ("y", "train")}
    assert _listed(tmp_path, "label,file\n#dawn,#1.png\n#dusk,1.png\n").classes == [
        "#dawn",
        "#dusk",
    ]


def test_a_header_behind_a_hash_may_name_numbered_classes(tmp_path):
    source = _listed(_save(tmp_path, "a.png", "b.png"), "#file,0,1\na.png,1,0\nb.png,0,1\n")
    assert _rows(source) == {"a.png": ("0", "train"), "b.png": ("1", "train")}


def test_a_folder_may_start_with_a_hash_and_a_space(tmp_path):
    source = _listed(_save(tmp_path, "#1 a/a.png", "# 2/b.png"), "#1 a/a.png x\n# 2/b.png y\n")
    assert _rows(source) == {"#1 a/a.png": ("x", "train"), "# 2/b.png": ("y", "train")}


def test_a_zip_stands_for_its_folder_in_every_command(runs):
    run = runs.train("run", "run.max_steps=2")
    folder = make_photos(runs.folder / "packed" / "new", {"red": 3, "blue": 2}, seed=5)
    archive = shutil.make_archive(runs.folder / "new", "zip", folder.parent)
    model = load_model(run.path)
    assert evaluate(model, archive) == evaluate(model, folder)

    expected = predict(model, folder.parent)
    for answer in expected:
        answer["path"] = answer["path"].replace(str(folder.parent), archive)
    assert predict(model, archive) == expected
    lines = command("predict", run.path, archive, "--format", "jsonl").out.splitlines()
    assert list(map(json.loads, lines)) == expected
    with ZipFile(runs.folder / "odd.zip", "w") as odd:
        for name, path in zip(["./top.png", "./red/1.png"], folder.glob("red/*"), strict=False):
            odd.writestr(name, path.read_bytes())
    assert len(predict(model, odd.filename)) == 2
    assert evaluate(model, odd.filename)["samples"] == 1
    assert "Unpack" in command("suggest", run.path, archive, status=1).err
