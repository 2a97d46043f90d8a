"""Cache entries and decoded images under damage, and sets that are decoded lazily."""

import os
import resource
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import load, load_folder
from support.photos import picture
from support.ranks import CONTEXT

from finetune_app.core.cache import Cache, Column, Fill
from finetune_app.core.errors import UserError
from finetune_app.core.world import World

ALL = np.arange(61)


def _entry(cache, calls, during=None, **options):
    def fill(indices):
        calls.append(len(indices))
        if during:
            during()
        return [torch.from_numpy(indices)[:, None].repeat(1, 600)]

    [rows] = cache.entry("key", 70, [Column((600,), torch.int64)], Fill(fill), "Filling", **options)
    return rows


def _zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def _shorten(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("name", ["0.bin", "0.crc"])
@pytest.mark.parametrize("damage", [_zero, _flip_a_bit, _shorten, Path.unlink])
def test_a_damaged_entry_is_rebuilt_and_a_sound_one_is_not(tmp_path, damage, name):
    calls = []
    for _ in range(2):
        _entry(Cache(str(tmp_path), 1, World()), calls)
    assert calls == [32, 32, 6]
    damage(tmp_path / "key.rows" / name)
    indices, out = np.array([69, 3, 4, 5, 3, 0]), torch.zeros(8, 600, dtype=torch.int64)
    _entry(Cache(str(tmp_path), 1, World()), calls).read(indices, out)
    assert out[:, -1].tolist() == [*indices, 0, 0]


def _fill_in_lockstep(world, folder, nodes):
    """Each call of `fill` is a collective, as it is through a sharded model."""
    if nodes == 2:
        world, folder = replace(world, local_rank=0, local_size=1), folder / str(world.rank)
    calls, cache = [], Cache(str(folder), 1, world)
    try:
        rows = _entry(cache, calls, lambda: torch.distributed.barrier(), lockstep=True)
    except UserError as error:
        return str(error)
    assert rows.read(np.arange(70))[:, 0].tolist() == list(range(70))
    return len(calls)


def test_ranks_fill_in_lockstep_whichever_node_lacks_the_entry(tmp_path, two_ranks):
    assert two_ranks.call(_fill_in_lockstep, tmp_path / "one", 1) == [2, 2]
    assert two_ranks.call(_fill_in_lockstep, tmp_path, 2) == [3, 3]
    assert two_ranks.call(_fill_in_lockstep, tmp_path, 2) == [0, 0]
    _flip_a_bit(tmp_path / "1/key.rows/0.bin")
    assert two_ranks.call(_fill_in_lockstep, tmp_path, 2) == [3, 3]


def _fill_with_a_small_quota(world, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if world.rank else limits[0], limits[1]))
    try:
        return _fill_in_lockstep(world, folder, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_one_ranks_full_disk_stops_all_ranks_together(tmp_path, two_ranks):
    first, second = two_ranks.call(_fill_with_a_small_quota, tmp_path)
    assert first == second
    assert "Free some space" in first
    assert list(tmp_path.glob("*/*")) == []


def test_a_cache_that_cannot_be_written_names_the_cause(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(UserError, match=r"Name a folder you can write to with cache\.dir"):
        Cache(str(tmp_path / "home/.cache"), 1, World()).has_room(1)
    with pytest.raises(UserError, match="deleted while it was being filled"):
        _entry(Cache(str(tmp_path / "c"), 1, World()), [], lambda: shutil.rmtree(tmp_path / "c"))


@pytest.fixture
def root(tmp_path, photos):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.mark.parametrize("damage", [_zero, _shorten])
def test_images_whose_store_is_damaged_in_mid_run_stream_instead(root, damage):
    images = load_folder(root).images
    before = images.read(ALL)
    [path] = root.parent.glob("cache/*/1.bin")
    damage(path)
    os.utime(path, (1, 1))  # the clock may not have moved on yet
    assert torch.equal(images.read(ALL), before)


@pytest.mark.parametrize("options", [{"max_gb": 0}, {"decode": "lazy"}])
def test_an_image_that_changes_while_streaming_is_noticed(root, options):
    picture(1).save(root / "train/blue/0.bmp")
    dataset = load_folder(root, **options)
    assert torch.equal(dataset.images.read(ALL), load_folder(root).images.read(ALL))
    picture(2).save(root / "train/blue/0.bmp")
    with pytest.raises(UserError, match=r"blue/0\.bmp changed during the run"):
        dataset.images.read(ALL)


@pytest.mark.parametrize("source", ["folder", "torchvision"])
def test_images_behind_a_link_that_is_turned_are_read_anew(tmp_path, source):
    for level in (0, 100):
        for number, name in enumerate(("a/1", "a/2", "b/1", "b/2")):
            (path := tmp_path / f"{level}/{name}.bmp").parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (16, 16), level + 20 * number).save(path)
            os.utime(path, (1, 1))
    (root := tmp_path / "root").mkdir()
    for level in (0, 100):
        for label in "ab":
            (root / label).unlink(missing_ok=True)
            (root / label).symlink_to(tmp_path / f"{level}/{label}")
        images = load(tmp_path, source=source, root=str(root), name="ImageFolder").images
        assert images.read(np.arange(4))[:, 0, 0, 0].tolist() == list(range(level, level + 80, 20))


def test_a_large_set_and_a_plan_start_without_decoding(root):
    with mock.patch("finetune_app.data.store.examine", side_effect=AssertionError):
        with mock.patch("finetune_app.data.dataset._LARGE_SET", 61):
            assert load_folder(root).images.streams
        with mock.patch("finetune_app.data.dataset._MAX_QUICKLY_DECODED", 60):
            assert not load_folder(root, quick=True).images.streams


def test_a_bad_image_in_a_lazy_set_stops_the_run_or_is_a_blank(root):
    sound = load_folder(root, decode="lazy").images.read(ALL)
    _shorten(root / "train/blue/0-0-01.png")
    with pytest.raises(UserError, match=r"(?s)0-0-01\.png cannot be read.*skip_unreadable=true"):
        load_folder(root, decode="lazy").images.read(ALL)
    images = load_folder(root, decode="lazy", skip_unreadable=True).images
    found = images.read(ALL)
    assert torch.equal(found[ALL != 1], sound[ALL != 1])
    assert len(found[1].flatten(0, 1).unique(dim=0)) == 1
    # A share that goes away must not turn the rest of the run into blanks.
    (root / "train/blue/0-0-02.png").unlink()
    with pytest.raises(UserError, match=r"0-0-02\.png cannot be read: No such file"):
        images.read(ALL)


def test_a_lazy_set_is_known_again_when_moved_and_not_when_changed(root):
    stored = load_folder(root, decode="lazy").fingerprint()
    root = root.rename(root.with_name("moved"))
    assert load_folder(root, decode="lazy").differences(stored) == []
    picture(1, size=(9, 9)).save(root / "val/red/1-2-00.png")
    assert load_folder(root, decode="lazy").differences(stored) == [
        "the validation split has other images"
    ]
    (root / "train/red/0-2-00.png").unlink()
    assert "had 48 images, and has 47" in load_folder(root, decode="lazy").differences(stored)[0]


def _load_with_little_memory(root, pipe):
    load_folder(root, workers=1, exclude=["huge.png"])  # for its imports and threads
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 250_000_000, resource.RLIM_INFINITY))
    try:
        load_folder(root, workers=1, skip_unreadable=True)
    except UserError as error:
        pipe.send(str(error))


@pytest.mark.slow
def test_an_image_too_large_for_the_memory_is_named(root):
    Image.new("1", (20_000, 20_000)).save(root / "train/red/huge.png", compress_level=1)
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_load_with_little_memory, args=(root, theirs))
    process.start()
    theirs.close()
    assert "train/red/huge.png cannot be read: too large to decode in the memory" in ours.recv()
    process.join()
