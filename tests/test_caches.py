"""The image store and the trunk cache change how fast a run is, and nothing else."""

import os
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from support.nets import Block
from support.photos import picture
from support.runs import assert_same_weights
from support.trunk import TrunkLog

from finetune_app.core.errors import UserError
from finetune_app.data import store

SAME_VIEWS = (
    "augment.views=2",
    "+model.batchnorm=true",
    "+model.dropout=0.2",
    "optim=sgd",
    "thaw.phases=[{thaw:[head],steps:8},{thaw:[layer3],steps:9},{thaw:[layer2],steps:8},"
    "{freeze:[layer2,layer3],steps:8}]",
)


def _notes(run):
    return [event["message"] for event in run.events("note") if "cached_stages" in event]


def _entries(runs, kind):
    return set((runs.folder / "cache").glob(f"{kind}-*.rows"))


@pytest.mark.parametrize("engine", ["single", "ddp", "fsdp1", "fsdp2"])
def test_cached_and_uncached_training_agree_on_the_same_views(runs, two_ranks, engine):
    on = None if engine == "single" else two_ranks
    cached, uncached = (
        runs.train(choice, *SAME_VIEWS, f"engine={engine}", f"cache.trunk={choice}", on=on)
        for choice in ("true", "false")
    )
    # Two training views and the validation images, each after layer1, layer2 and layer3.
    assert len(_entries(runs, "trunk")) >= 9
    assert_same_weights(cached.final_weights(), uncached.final_weights(), 1e-5)
    losses = [[event["loss"] for event in run.events("validation")] for run in (cached, uncached)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_cached_phase_never_runs_its_trunk_for_a_step(runs):
    trained_on = Counter()
    forward = Block.forward

    def counting(self, inputs):
        trained_on[torch.is_grad_enabled() and len(inputs) == 12] += 1
        return forward(self, inputs)

    with mock.patch.object(Block, "forward", counting):
        runs.train("cached", *SAME_VIEWS, "cache.trunk=true")
        # Of the five blocks, the phases train 0, 1, 3 and 0.
        assert trained_on.pop(True) == 9 * 1 + 8 * 3
        runs.train("uncached", *SAME_VIEWS, "cache.trunk=false")
        assert trained_on[True] == 5 * (8 + 9 + 8 + 8)


def _images_through_trunk(runs, name, *overrides):
    log = TrunkLog(runs.folder / f"{name}.txt")
    runs.train(name, *overrides, patches=[log.patch])
    return log.images()


def test_a_deeper_cut_is_filled_from_the_shallower_and_both_are_reused(runs):
    phases = "thaw.phases=[{thaw:[head],epochs:3,views:1},{thaw:[layer2,layer3],epochs:3,views:2}]"
    assert _images_through_trunk(runs, "first", phases) == {(None, 2): 2 * 48 + 13, (2, 4): 48 + 13}
    assert _images_through_trunk(runs, "second", phases, "optim.lr=0.1") == {}


@pytest.mark.parametrize(
    "change",
    ["seed=1", "precision=bf16", "data.image_size=18", "augment.flip=false", "+model.width=4"],
)
def test_other_weights_precision_or_preprocessing_get_another_entry(runs, change):
    runs.train("first", "run.max_steps=1")
    assert _images_through_trunk(runs, "second", "run.max_steps=1", change)


def test_a_replaced_file_is_noticed_even_with_the_same_size_and_time(runs, tmp_path):
    root = shutil.copytree(runs.photos, tmp_path / "photos")
    path = root / "train/red/swapped.bmp"
    picture(1).save(path)
    runs.train("before", f"data.root={root}")
    stat = path.stat()
    picture(2).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    warm = runs.train("warm", f"data.root={root}")
    cold = runs.train("cold", f"data.root={root}", f"cache.dir={tmp_path / 'empty'}")
    assert_same_weights(warm.final_weights(), cold.final_weights())


def test_a_cut_off_entry_is_rebuilt(runs):
    first = runs.train("first")
    for path in (runs.folder / "cache").glob("*/*.bin"):
        os.truncate(path, path.stat().st_size // 2)
    assert_same_weights(runs.train("second").final_weights(), first.final_weights())


def test_an_entry_whose_filling_failed_is_not_published(runs):
    failing = mock.patch.object(
        store, "content_digest", side_effect=[1] * 40 + [ZeroDivisionError] * 80
    )
    with failing, pytest.raises(ZeroDivisionError):
        runs.train("run")
    assert list((runs.folder / "cache").iterdir()) == []


def test_images_are_decoded_once_and_stream_when_over_budget(runs, two_ranks, capsys):
    stored = runs.train("stored", "cache.trunk=false", on=two_ranks)
    with mock.patch.object(store, "examine", side_effect=AssertionError):
        runs.train("again", "cache.trunk=false")
    shutil.rmtree(runs.folder / "cache")
    streamed = runs.train("streamed", "cache.max_gb=0", on=two_ranks)
    assert not _entries(runs, "images") | _entries(runs, "trunk")
    assert "would exceed cache.max_gb" in _notes(streamed)[0]
    assert_same_weights(streamed.final_weights(), stored.final_weights())


def test_a_budget_counts_the_decoding_of_streamed_images(runs):
    """At a minute an image, a fit of the head and the report's pictures take many hours."""
    slow = [("finetune_app.data.store.decoding_seconds", lambda *_: 60)]
    words = "run.minutes=120", "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
    assert runs.train("stored", *words, patches=slow).summary["status"] == "finished"
    with pytest.raises(UserError, match="too short"):
        runs.train("streamed", *words, "data.decode=lazy", patches=slow)


def test_a_full_cache_disk_computes_the_same_views(runs):
    cached = runs.train("cached", *SAME_VIEWS)
    full = mock.Mock(free=0)
    with mock.patch("shutil.disk_usage", return_value=full):
        live = runs.train("live", *SAME_VIEWS, f"cache.dir={runs.folder / 'full'}")
    assert "not the same to the last bit" in live.events("warning")[0]["message"]
    assert_same_weights(live.final_weights(), cached.final_weights(), 1e-5)


def test_old_entries_make_way_and_other_files_stay(runs):
    old = runs.folder / "cache/trunk-old.rows"
    old.mkdir(parents=True)
    (old / "0.bin").write_bytes(bytes(1_000_000))
    (runs.folder / "cache/notes.txt").write_text("mine")
    for path in (old / "0.bin", old, runs.folder / "cache/notes.txt"):
        os.utime(path, (0, 0))
    runs.train("roomy", "run.max_steps=1")
    assert old.exists()
    runs.train("tight", "run.max_steps=1", "cache.max_gb=0.001")
    assert not old.exists()
    assert (runs.folder / "cache/notes.txt").exists()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model._target_=support.nets.Bypassed", "cache.trunk=true"], "flows around fc"),
        (["train.mixup=0.2"], "mixup"),
        (["train.update_batchnorm=all"], "BatchNorm"),
        (["thaw.phases=[{thaw:[head],steps:2}]"], "too short"),
        (["thaw.phases=[{thaw:[layer1,head],steps:8}]"], "too shallow"),
    ],
)
def test_the_run_says_why_it_does_not_cache(runs, overrides, reason):
    assert reason in _notes(runs.train("run", "run.max_steps=1", *overrides))[0]
    assert not _entries(runs, "trunk")
