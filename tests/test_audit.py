"""The thaw audit catches each silent failure when its repair is taken out, and only those."""

import pytest
import torch
from support.ranks import RankFailure
from support.runs import Run, do_nothing

from finetune_app.core.errors import TrainingError
from finetune_app.engines.engine import Engine
from finetune_app.engines.torch_private import rebuild_ddp_reducer
from finetune_app.training.optimizer import PhasedOptimizer

PRIVATE = "finetune_app.engines.torch_private"
SETTLE = "finetune_app.engines.trainable.settle"

_real_set_trainable = Engine.set_trainable


def _probe_then_thaw(engine, names):
    """A forward pass with no backward pass. The loop's own validation would hide it from FSDP1."""
    if any(name.startswith("layer2") for name in names):
        engine.model(torch.ones(2, 3, 16, 16))
    _real_set_trainable(engine, names)


@pytest.mark.parametrize(
    ("repair", "overrides"),
    [
        (f"{PRIVATE}.free_unsharded", ["engine=fsdp1", "engine.sharding=grad_op"]),
        (SETTLE, ["engine=fsdp2", "wrap=root"]),
        (SETTLE, ["engine=fsdp2", "engine.sharding=grad_op"]),
    ],
)
def test_a_lost_thaw_stops_the_run(runs, two_ranks, repair, overrides):
    overrides = [*overrides, "cache.trunk=false"]
    patches = [("finetune_app.engines.engine.Engine.set_trainable", _probe_then_thaw)]
    runs.train("repaired", *overrides, on=two_ranks, patches=patches)
    with pytest.raises(
        RankFailure, match=r"audit failed.*\n  layer2\.0\.conv\.weight .*still frozen"
    ):
        runs.train("broken", *overrides, on=two_ranks, patches=[*patches, (repair, do_nothing)])


def _rebuild_only_once(ddp):
    """As if DDP had been wrapped around the first phase's parameters."""
    if not hasattr(ddp, "rebuilt"):
        ddp.rebuilt = True
        rebuild_ddp_reducer(ddp)


def test_replicas_that_drift_apart_stop_the_run(runs, two_ranks):
    patches = [(f"{PRIVATE}.rebuild_ddp_reducer", _rebuild_only_once)]
    with pytest.raises(RankFailure, match=r"layer2\.0\.conv\.weight differs between replicas"):
        runs.train("run", "engine=ddp", on=two_ranks, patches=patches)


def _lose_a_gradient(self, *arguments):
    self._engine.shards.by_name["fc.bias"].parameter.grad = None
    _real_step(self, *arguments)


def _nudge_frozen(self, *arguments):
    self._engine.shards.tensors(["conv.bias"])["conv.bias"].add_(1e-6)
    _real_step(self, *arguments)


_real_step = PhasedOptimizer.step


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (_lose_a_gradient, "fc.bias is trainable but got no gradient"),
        (_nudge_frozen, "conv.bias is frozen but moved"),
        (do_nothing, "nothing in head moved"),
    ],
)
def test_a_faulty_update_stops_the_run_and_is_logged(runs, step, fault):
    with pytest.raises(TrainingError, match=fault):
        runs.train("run", patches=[("finetune_app.training.optimizer.PhasedOptimizer.step", step)])
    [audit] = Run(runs.folder / "run").events("audit")
    assert not audit["passed"]
    assert fault in audit["verdict"]


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "ddp"])
def test_unused_skipped_tied_and_zeroed_parts_raise_no_alarm(runs, two_ranks, engine):
    awkward = ("model._target_=support.nets.Awkward", "optim=sgd", "wrap=blocks")
    run = runs.train("run", *awkward, f"engine={engine}", on=two_ranks)
    assert [event["passed"] for event in run.events("audit")] == [True] * 3
    best = run.best_weights()
    assert torch.equal(best["layer2.1.conv.weight"], best["layer1.0.conv.weight"])


@pytest.mark.parametrize("lr", [0, 1e-14])
def test_a_rate_too_small_to_move_anything_raises_no_alarm(runs, lr):
    run = runs.train("run", f"optim.lr={lr}")
    assert [event["passed"] for event in run.events("audit")] == [True] * 3


LEFT_OUT = (
    "model._target_=support.nets.OwnHabits",
    "+model.stages={stem:[conv],body:[body],head:[fc]}",
    "cache.trunk=false",
    "thaw.phases=[{thaw:[head],steps:3}]",
)


def test_a_frozen_norm_that_no_stage_holds_keeps_its_statistics(runs):
    assert not runs.train("run", *LEFT_OUT).final_weights()["norm.running_mean"].any()


def test_frozen_statistics_that_drift_stop_the_run(runs):
    all_train = ("finetune_app.training.parts.eval_mode_modules", lambda *_: set())
    with pytest.raises(TrainingError, match=r"norm\.running_mean is frozen but changed"):
        runs.train("run", *LEFT_OUT, patches=[all_train])
