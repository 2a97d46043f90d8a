"""Class folders as people have them, and the data check."""

import os
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.datasets import load_folder as _load
from support.datasets import names_in
from support.photos import make_photos, picture
from support.ranks import RankFailure

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.sources import open_source
from finetune_app.inference.predict import find_images


def _contents(dataset):
    """What training sees: each split's labels and pixels, whatever the files are called."""
    return {
        split: sorted((dataset.source.label(i), dataset.checks.pixel_digests[i]) for i in at)
        for split, at in dataset.splits.items()
    }


@pytest.fixture
def root(tmp_path, photos):
    return shutil.copytree(photos, tmp_path / "my photos, [2024] é")


def _rename_splits(root):
    (root / "train").rename(root / "Training_set")
    (root / "val").rename(root / "VALID")


def _rename_files(root):
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        path.rename(path.with_name(f"写真 {number}.{['PNG', 'JpEg'][number % 2]}"))


def _prefix_and_double(root):
    for split in ("train", "val"):
        (root / f"seg_{split}").mkdir()
        (root / split).rename(root / f"seg_{split}" / f"seg_{split}")


def _double(root):
    (root / "train").rename(root / "inner")
    (root / "train").mkdir()
    (root / "inner").rename(root / "train/train")


def _add_label_files(root):
    for name in ("labels.csv", "train/metadata.jsonl", "train/red/0-2-00.xml"):
        (root / name).write_text("notes")


def _hide_characters(root):
    (root / "val/red").rename(root / "val/\u200bred\xa0")


def _nest(root):
    (root / "train/red/2023/May").mkdir(parents=True)
    for path in list((root / "train/red").glob("*1.png")):
        path.rename(root / "train/red/2023/May" / path.name)


def _link(root):
    for name in ("train/red", "val", "train/blue/0-0-00.png"):
        (root / name).symlink_to((root / name).rename(root.parent / name.replace("/", "-")))
    (root / "train/green/loop").symlink_to(root / "train/green")
    (root / "train/green/up").symlink_to(root)


def _litter(root):
    for folder in (root, root / "train", root / "train/red"):
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir/a.png", ".thumbnails", "#recycle"):
            (folder / name).mkdir(parents=True)
            picture(5).save(folder / name / "a.png")
        for name in ("._a.png", ".DS_Store", "Thumbs.db", "desktop.ini"):
            (folder / name).write_text("litter")


@pytest.mark.parametrize(
    "mess",
    [
        *(_rename_splits, _rename_files, _nest, _link, _litter),
        *(_prefix_and_double, _double, _add_label_files, _hide_characters),
    ],
)
def test_a_messy_folder_gives_what_the_clean_one_does(root, mess):
    clean = _contents(_load(root))
    assert [len(members) for members in clean.values()] == [48, 13, 0]
    mess(root)
    dataset = _load(root)
    assert _contents(dataset) == clean
    assert dataset.warnings == []


def test_a_class_missing_from_one_split_shifts_nothing(root):
    shutil.rmtree(root / "val/blue")
    dataset = _load(root)
    assert list(dataset.counts("validation")) == [0, 4, 4]
    assert dataset.warnings == ["Classes with no validation images are not measured: blue."]


def test_both_unicode_spellings_of_a_class_are_one_class(root):
    for split, form in (("train", "NFC"), ("val", "NFD")):
        (root / split / "red").rename(root / split / unicodedata.normalize(form, "rosé"))
    assert _load(root).classes == ["blue", "green", "rosé"]


def test_a_class_spelled_in_another_case_is_ambiguous(root):
    (root / "val/red").rename(root / "val/Red")
    with pytest.raises(UserError, match=r"'red' and 'Red'.*data\.label_case=merge"):
        _load(root)
    assert list(_load(root, label_case="merge").counts("validation")) == [5, 4, 4]


def test_splits_with_unusual_names_do_not_pass_for_classes_in_silence(root):
    (root / "train").rename(root / "learn")
    (root / "val").rename(root / "check")
    assert "If those are the real classes" in _load(root).warnings[0]


def test_train_can_be_a_class(tmp_path):
    root = make_photos(tmp_path / "vehicles", {"bus": 3, "test": 3, "train": 3})
    assert _load(root).classes == ["bus", "test", "train"]
    assert "test is taken as a class" in _load(root).warnings[0]


def test_a_made_split_is_seeded_stratified_and_keeps_copies_together(tmp_path):
    root = make_photos(tmp_path / "flat", {"many": 40, "few": 10, "two": 2, "one": 1})
    dataset = _load(root)
    assert dict(zip(dataset.classes, dataset.counts("validation"), strict=True)) == {
        "few": 2,
        "many": 8,
        "one": 0,
        "two": 1,
    }
    assert _contents(_load(root)) == _contents(dataset) != _contents(_load(root, seed=1))
    for path in list(root.glob("many/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    train, validation, _ = _contents(_load(root)).values()
    assert set(train).isdisjoint(validation)


def _load_as_a_node_of_its_own(world, folders):
    os.chdir(folders[world.rank])
    _load(Path("photos"), world=replace(world, local_rank=0, local_size=1))


def test_nodes_with_different_copies_are_refused(photos, tmp_path, two_ranks):
    folders = [shutil.copytree(photos, tmp_path / node / "photos").parent for node in "ab"]
    picture(9).save(tmp_path / "b/photos/val/red/1-2-00.png")
    with pytest.raises(RankFailure, match="do not all have the same images"):
        two_ranks.call(_load_as_a_node_of_its_own, folders)


def test_what_is_left_out_is_counted(root):
    for name in ("a.CR2", "b.cr2", "c.mov", "LICENSE", "notes.TXT"):
        (root / "train/red" / name).write_text("other")
    make_photos(root / "test", {".": 2}, seed=3)
    make_photos(root, {"unsorted": 3}, seed=4)
    report = "\n".join(_load(root).warnings)
    assert "3 files in formats that are not read: 2 .cr2, 1 .mov" in report
    assert "2 images outside any class folder" in report
    assert "3 images beside the split folders" in report


def test_identical_images_across_splits_and_labels_are_named(root):
    shutil.copy(root / "train/red/0-2-00.png", root / "val/red/leak.png")
    shutil.copy(root / "train/red/0-2-01.png", root / "train/blue/both.png")
    leak, conflict = _load(root).warnings
    assert "val/red/leak.png (train/red/0-2-00.png)" in leak
    assert "train/blue/both.png (blue) = train/red/0-2-01.png (red)" in conflict


def test_unreadable_and_missing_files_stop_the_run_unless_skipped(root):
    clean = _contents(_load(root))
    (root / "train/red/cut.png").write_bytes((root / "train/red/0-2-00.png").read_bytes()[:200])
    (root / "val/red/empty.jpg").touch()
    with pytest.raises(UserError, match=r"(?s)cut\.png: .*truncated.*empty\.jpg.*skip_unreadable"):
        _load(root)
    (root / "train/red/gone.png").symlink_to(root / "nowhere")
    with pytest.raises(UserError, match=r"(?s)missing.*gone\.png \(a broken link\)"):
        _load(root)
    dataset = _load(root, skip_unreadable=True)
    assert _contents(dataset) == clean
    assert len(dataset.warnings) == 2


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"cat": 4}, "only one class, 'cat'"),
        ({".": 4}, "(?s)no labelled images.*outside any class folder"),
        ({"val/cat": 2, "val/dog": 2}, "no train/"),
        ({"bus": 2, "train/steam": 2, "train/electric": 2}, "could be a split or a class"),
        ({"train": 4, "test": 4}, "use data=csv"),
        ({"Dataset/0": 2, "Dataset/1": 2, "Examples": 2}, r"too high.*data\.root=\S+/Dataset\."),
        ({"a/b/cat": 2, "a/b/dog": 2}, r"too high.*data\.root=\S+/a/b\."),
        ({"pets/cat": 2, "pets/dog": 2}, r"too high.*data\.root=\S+/pets\."),
        ({"v2/train/cat": 2, "v2/val/cat": 2, "figures": 1}, r"data\.root=\S+/v2\."),
        ({"train/cat": 2, "train/dog": 2, "val/images": 2}, "shares no class.*images"),
        ({"cat": 2, "dog" + "/d" * 101: 2}, "nested over 100"),
        ({"cat": 1, "dog": 1}, "none is left for validation"),
    ],
)
def test_a_folder_that_cannot_train_says_why(tmp_path, layout, message):
    with pytest.raises(UserError, match=message):
        _load(make_photos(tmp_path / "photos", layout))


def test_a_class_may_hold_folders_beside_one_that_does_not(tmp_path):
    root = make_photos(tmp_path / "pets", {"dog/pug": 3, "dog/husky": 3, "cat": 5})
    dataset = _load(root)
    assert (dataset.classes, dataset.warnings) == (["cat", "dog"], [])


def test_classes_that_only_contain_the_word_train_stay_classes(tmp_path):
    root = make_photos(tmp_path / "things", {"toy_train/a": 3, "test_tube/b": 3})
    assert _load(root).classes == ["test_tube", "toy_train"]


def test_classes_come_from_the_training_split(root):
    make_photos(root / "val", {"amber": 2}, seed=5)
    make_photos(root / "test", {"unknown": 3}, seed=6)
    dataset = _load(root)
    assert dataset.classes == ["blue", "green", "red"]
    assert [len(members) for members in dataset.splits.values()] == [48, 13, 0]
    assert "2 labels are left out of the scores: amber" in dataset.warnings[0]
    assert "test split is not scored: it has unknown" in dataset.warnings[1]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"exclude": ["*-00.PNG"]}, [19, 15, 11]),
        ({"exclude": ["train/red/0-2-0?.png"]}, [20, 16, 2]),
        ({"exclude": ["green/"]}, [20, 12]),
        ({"ignore_labels": ["blue"]}, [16, 12]),
    ],
)
def test_files_and_labels_can_be_left_out(root, options, counts):
    dataset = _load(root, **options)
    assert (list(dataset.counts("train")), dataset.warnings) == (counts, [])


def test_a_glob_or_label_that_fits_nothing_is_named(root):
    glob, label = _load(root, exclude=["*.tif"], ignore_labels=["gren"]).warnings
    assert "'*.tif'" in glob
    assert "'gren'" in label
    assert "Nearest: green" in label


@pytest.mark.parametrize(
    ("pattern", "glob"),
    [("{}.png", "*.png"), ("{}_mask.png", "*_mask.*"), ("masks/{}.png", "masks")],
)
def test_masks_beside_photos_are_left_out(tmp_path, pattern, glob):
    for number in range(8):
        folder = tmp_path / "tiles" / ("crack", "free")[number % 2]
        (mask := folder / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.jpg")
        Image.fromarray(np.eye(20, 24, number, dtype=np.uint8) * 255).save(mask)
    dataset = _load(tmp_path / "tiles")
    assert {dataset.name(index)[-4:] for index in range(len(dataset.targets))} == {".jpg"}
    assert f"data.exclude=[{glob}]" in dataset.warnings[0]
    assert _load(tmp_path / "tiles", exclude=[glob]).warnings == []
    to_predict, count = find_images([tmp_path / "tiles", mask])
    assert (count, [path.suffix for path in to_predict]) == (9, [".jpg"] * 8 + [mask.suffix])


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_zip_archive_gives_what_its_folder_does(tmp_path, photos, wrapped):
    where = (photos.parent, photos.name) if wrapped else (photos,)
    archive = Path(shutil.make_archive(tmp_path / "photos", "zip", *where))
    shutil.copytree(photos, tmp_path / "plain")
    assert _load(archive).fingerprint() == _load(tmp_path / "plain").fingerprint()
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(UserError, match="Cannot unpack"):
        _load(archive)


def test_photos_of_people_in_masks_are_not_masks(tmp_path):
    for number in range(8):
        (folder := tmp_path / "faces" / ("mask", "bare")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        picture(number).save(folder / f"{number // 2}.png")
    dataset = _load(tmp_path / "faces")
    assert (len(dataset.targets), dataset.warnings) == (8, [])


def test_images_are_identical_by_all_their_pixels(root):
    for name, end in (("train/red/a.png", 0), ("val/red/b.png", 255), ("val/red/c.bmp", 0)):
        pixels = np.full((20, 80, 3), 99, np.uint8)
        pixels[:, :5] = end
        Image.fromarray(pixels).save(root / name)
    twins = _load(root, fit="crop").warnings[0]
    assert twins.startswith("1 validation image is left out")
    assert "c.bmp" in twins


def test_a_made_split_is_the_one_that_format_1_made(tmp_path):
    """The names are from that release."""
    dataset = _load(make_photos(tmp_path / "flat", {"b": 10, "a": 12, "c": 5}), seed=3)
    assert names_in(dataset, "validation") == [
        "a/0-1-07.png",
        "a/0-1-11.png",
        "b/0-0-04.png",
        "b/0-0-07.png",
        "c/0-2-02.png",
    ]


def test_a_class_with_one_spelling_keeps_it(tmp_path):
    root = make_photos(tmp_path / "photos", {"a  b": 2, "c\x1b[31m": 2})
    assert _load(root).classes == ["a  b", "c\x1b[31m"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "photos"}, "must be one of digits, folder"),
        ({"source": "folder"}, "Name the folder of photos"),
        ({"source": "csv"}, "Name the label file"),
        ({"source": "torchvision"}, "Name the torchvision data set"),
        ({"source": "folder", "root": "photos", "labels": "a.csv"}, "read only with data=csv"),
        ({"source": "digits", "exclude": ["*.png"]}, "data.exclude is for files"),
        ({"source": "digits", "root": "photos"}, "data.root would be ignored"),
    ],
)
def test_a_source_names_the_key_that_it_lacks_or_would_ignore(keys, message):
    with pytest.raises(UserError, match=message):
        open_source(Config(data=DataConfig(**keys)), World())
