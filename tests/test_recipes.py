"""What `auto` stands for in a thaw's keys, and how the presets and long phases use it."""

import pytest
import timm
from safetensors.torch import save_file
from support.runs import REPOSITORY, prepared

from finetune_app.cli.compose import compose

CONVNEXT = (
    "model._target_=null",
    "model.pretrained=false",
    "model.name=convnext_atto",
    "data.image_size=32",
    "optim=adamw",
    "thaw.phases=[{thaw:[all],steps:1}]",
)
PRESETS = {path.stem for path in (REPOSITORY / "conf/thaw").glob("*.yaml")}


def _rates(runs, *overrides):
    """From the head down to the stem."""
    weights = runs.folder / "convnext.safetensors"
    save_file(timm.create_model("convnext_atto").state_dict(), weights)
    words = *CONVNEXT, "model.pretrained=true", f"model.weights={weights}", *overrides
    config = runs.config("run", *words)
    _, _, schedule = prepared(config)
    return [group.peak_lr for group in schedule.phases[0].groups]


def test_a_family_gets_its_rate_at_the_head_and_its_decay_at_the_stem(runs):
    head, *_, stem = _rates(runs, "optim.lr=auto", "thaw.depth_decay=auto")
    assert (head, stem) == pytest.approx((3e-4, 3e-5))


def test_without_decay_all_stages_get_the_recipes_middle_rate(runs):
    rates = _rates(runs, "optim.lr=auto", "thaw.depth_decay=1")
    assert rates == pytest.approx([(3e-4 * 3e-5) ** 0.5] * len(rates))


def test_random_weights_get_no_decay(runs):
    rates = _rates(runs, "thaw.depth_decay=auto", "model.weights=null", "model.pretrained=false")
    assert len(set(rates)) == 1


def test_a_typed_rate_is_the_heads_under_any_decay(runs):
    for decay in ("auto", 1, 0.5):
        assert _rates(runs, "optim.lr=0.002", f"thaw.depth_decay={decay}")[0] == 0.002


@pytest.mark.parametrize("preset", sorted(PRESETS - {"file", "full", "quick"}))
def test_a_preset_scores_a_fitted_head_before_it_thaws(preset):
    first = compose([f"thaw={preset}"]).thaw.phases[0]
    assert first.thaw == ["head"]
    assert first.solve == "auto" or first.refit_head


def test_a_linear_probe_ends_on_the_head_that_a_direct_fit_gives(runs):
    """Also from a cached trunk, whose views could all be augmented."""
    fitted = runs.train("fitted", "thaw.phases=[{thaw:[head],solve:true,steps:1}]")
    phases = "thaw.phases=[{thaw:[head],epochs:2,refit_head:true}]"
    probe = runs.train("probe", phases, "cache.trunk=true")
    losses = [run.events("validation")[-1]["loss"] for run in (fitted, probe)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize(
    ("steps", "overrides", "views"),
    [
        (100, [], 2),
        (5000, [], None),
        (5000, ["cache.trunk=true"], 2),
        (5000, ["augment.views=3"], 3),
    ],
)
def test_a_long_thaw_gets_new_views_in_place_of_a_cache(runs, steps, overrides, views):
    phases = f"thaw.phases=[{{thaw:[layer3,head],steps:{steps}}}]"
    words = phases, "cache.trunk=auto", "run.max_steps=1", *overrides
    [note] = [note for note in runs.train("run", *words).events("note") if "why" in note]
    assert note["views"] == views
    assert bool(note["cached_stages"]) == bool(views)


@pytest.mark.parametrize(
    ("name", "overrides", "policy"),
    [
        ("vit_small_patch14_dinov2", [], "auto"),
        ("vit_small_patch14_dinov2", ["model.head_type=patches"], "none"),
        ("test_resnet", [], "none"),
        ("test_resnet", ["augment.policy=rand"], "rand"),
    ],
)
def test_a_policy_is_the_familys_unless_it_is_typed_or_would_do_harm(runs, name, overrides, policy):
    words = *CONVNEXT, f"model.name={name}", "data.image_size=56", *overrides
    plan, _, _ = prepared(runs.config("run", *words))
    assert plan.config.augment.policy == policy
