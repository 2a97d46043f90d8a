"""Class folders as people have them, and the data check."""

import os
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from support.photos import make_photos, picture
from support.ranks import RankFailure

from finetune_app.config import Config, DataConfig
from finetune_app.data.dataset import load_dataset
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.sources import class_names, open_source
from finetune_app.runtime.cache import Cache
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World


def _load(root, seed=0, world=None, **options):
    world = world or World()
    config = Config(seed=seed, data=DataConfig("folder", str(root), **options))
    source = open_source(config, world)
    cache = Cache(str(root.parent / "cache"), 20, world)
    classes = class_names(source.listing)
    return load_dataset(source, classes, Preprocessing(16), config, cache, 2, world)


def _contents(dataset):
    """What training sees: each split's labels and pixels, whatever the files are called."""
    return {
        split: sorted(
            (dataset.classes[dataset.labels[i]], dataset.images.pixel_digests[i]) for i in at
        )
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


@pytest.mark.parametrize("mess", [_rename_splits, _rename_files, _nest, _link, _litter])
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
    for name in ("a.HEIC", "b.heic", "c.mov", "LICENSE", "notes.TXT"):
        (root / "train/red" / name).write_text("other")
    make_photos(root / "test", {".": 2}, seed=3)
    make_photos(root, {"unsorted": 3}, seed=4)
    report = "\n".join(_load(root).warnings)
    assert "3 file(s) in formats that are not read: 2 .heic, 1 .mov" in report
    assert "2 image(s) outside any class folder" in report
    assert "3 image(s) beside the split folders" in report


def test_identical_images_across_splits_and_labels_are_named(root):
    shutil.copy(root / "train/red/0-2-00.png", root / "val/red/leak.png")
    shutil.copy(root / "train/red/0-2-01.png", root / "train/blue/both.png")
    leak, conflict = _load(root).warnings
    assert "train/red/0-2-00.png (train) = val/red/leak.png (validation)" in leak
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
        ({"cat": 1, "dog": 1}, "none is left for validation"),
    ],
)
def test_a_folder_that_cannot_train_says_why(tmp_path, layout, message):
    with pytest.raises(UserError, match=message):
        _load(make_photos(tmp_path / "photos", layout))
