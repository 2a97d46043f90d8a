"""`augment.policy` and `augment.transform`: for each image, and still a function of the seed."""

import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from support.photos import picture
from support.runs import assert_same_weights
from torchvision.transforms import v2

from finetune_app.cli.commands import main
from finetune_app.core.config import AugmentConfig
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import seeded
from finetune_app.data.batches import Augmenter
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.transforms import FIRST_STRONG_VIEW, ImageTransforms

PIXELS = torch.from_numpy(np.stack([np.array(picture(n, size=(32, 32))) for n in range(16)]))
RAW = Preprocessing(32, mean=(0, 0, 0), std=(1 / 255,) * 3, crop_pct=1.0)
NOTHING = AugmentConfig(min_area=1, max_aspect=1, flip=False, jitter=0, policy="none")
V2 = "torchvision.transforms.v2"
BLUR = f"+augment.transform._target_={V2}.GaussianBlur", "+augment.transform.kernel_size=5"
RANDOM = [
    {"policy": "trivial"},
    {"policy": "rand"},
    {"transform": {"_target_": f"{V2}.ColorJitter", "hue": 0.3}},
]


def views(rows=slice(None), view=0, seed=0, **changes):
    """(N, C, H, W), from 0 to 255."""
    augmenter = Augmenter(replace(NOTHING, **changes), RAW, seed)
    return augmenter.view(PIXELS[rows], np.arange(16)[rows], view).round()


def test_a_transform_does_what_torchvision_does_also_when_nested():
    blur = {"_target_": f"{V2}.GaussianBlur", "kernel_size": 5, "sigma": 1.5}
    steps = [blur, {"_target_": f"{V2}.RandomInvert", "p": 1}]
    expected = 255 - v2.functional.gaussian_blur(PIXELS.permute(0, 3, 1, 2), [5, 5], [1.5, 1.5])
    found = views(transform={"_target_": f"{V2}.Compose", "transforms": steps})
    assert (found - expected).abs().max() <= 1


@pytest.mark.parametrize("changes", RANDOM)
def test_a_view_follows_from_the_seed_its_number_and_the_image(changes):
    before = PIXELS.clone()
    whole = views(**changes)
    torch.manual_seed(123)
    assert views([9, 2], **changes).equal(whole[[9, 2]])
    for other in views(), views(view=1, **changes), views(seed=1, **changes):
        assert (other != whole).flatten(1).any(1).sum() >= 12
    assert PIXELS.equal(before)


def test_auto_is_trivial_only_once_each_image_has_been_met_often():
    assert views(view=FIRST_STRONG_VIEW - 1, policy="auto").equal(views())
    strong = views(view=FIRST_STRONG_VIEW, policy="trivial")
    assert views(view=FIRST_STRONG_VIEW, policy="auto").equal(strong)


def test_a_feed_thread_and_a_step_do_not_take_each_others_draws():
    def step():
        with seeded([1], torch.device("cpu")):
            return torch.cat([torch.rand(1) for _ in range(2000)])

    expected_step = step()
    expected_view = views(policy="rand")
    found = []
    feed = threading.Thread(target=lambda: found.extend(views(policy="rand") for _ in range(5)))
    feed.start()
    while feed.is_alive():
        assert step().equal(expected_step)
    assert [view.equal(expected_view) for view in found] == [True] * 5


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"_target_": f"{V2}.Resize", "size": 8}, r"image.s shape.*of shape \[3, 8, 8\]"),
        ({"_target_": f"{V2}.ToPILImage"}, "returned a Image"),
        ({"_target_": f"{V2}.GaussianBlur"}, "Cannot build.*kernel_size"),
        ({"_target_": f"{V2}.Nothing"}, "Cannot import"),
        ({"_target_": f"{V2}.CenterCrop", "size": -3}, "fails on an image|must return"),
        ({"size": 8}, "Name the transform's class"),
    ],
)
def test_an_unusable_transform_is_refused_before_the_run_begins(runs, transform, message):
    words = [f"+augment.transform.{key}={value}" for key, value in transform.items()]
    with pytest.raises(UserError, match=message):
        runs.train("run", *words)
    assert not (runs.folder / "run").exists()


def test_a_policy_is_refused_for_bands():
    config = replace(NOTHING, policy="rand")
    with pytest.raises(UserError, match="5 bands"):
        ImageTransforms(config, replace(RAW, bands=(1, 2, 3, 4, 5)), 0).check()


@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_run_with_both_resumes_exactly_and_is_the_same_on_two_ranks(runs, two_ranks, cached):
    words = "augment.policy=trivial", *BLUR, f"cache.trunk={cached}"
    whole = runs.train("whole", *words).final_weights()
    runs.train("resumed", *words, "run.max_steps=5")
    assert main(["resume", str(runs.folder / "resumed")]) == 0
    assert_same_weights(runs.train("resumed", *words).final_weights(), whole)
    sharded = runs.train("sharded", *words, "engine=fsdp2", on=two_ranks)
    assert_same_weights(sharded.final_weights(), whole, 1e-4)
    plain = runs.train("plain", f"cache.trunk={cached}").final_weights()
    assert not plain["fc.weight"].allclose(whole["fc.weight"], atol=1e-4)


def test_the_trunk_cache_notices_an_edit_to_the_users_transform(runs, monkeypatch):
    module = type(sys)("my_transforms")
    monkeypatch.setitem(sys.modules, "my_transforms", module)
    head = "thaw.phases=[{thaw:[head],steps:4}]", "cache.trunk=true"
    words = *head, "+augment.transform._target_=my_transforms.make"
    module.make = lambda: lambda image: image // 2
    darker = runs.train("darker", *words).final_weights()
    module.make = lambda: lambda image: 255 - image
    inverted = runs.train("inverted", *words).final_weights()
    assert not inverted["fc.weight"].equal(darker["fc.weight"])


def test_a_run_from_before_the_policy_goes_on_without_one(runs):
    run = runs.train("run", "run.max_steps=2")
    for name in ("request.yaml", "config.yaml"):
        stored = yaml.safe_load((run.path / name).read_text())
        del stored["augment"]["policy"], stored["augment"]["transform"]
        (run.path / name).write_text(yaml.safe_dump(stored))
    runs.train("run")
    assert yaml.safe_load((run.path / "config.yaml").read_text())["augment"]["policy"] == "none"
