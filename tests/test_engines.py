"""The training loop on every engine, against a plain loop in one process."""

import random
from unittest import mock

import pytest
import torch
from support.nets import Net
from support.reference import reference_weights
from support.runs import assert_same_weights, prepared, train_here

from finetune_app.core.errors import TrainingError, UserError
from finetune_app.core.world import World
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.engines.strategy import choose_strategy
from finetune_app.training.optimizer import PhasedOptimizer

DISTRIBUTED = ["fsdp1", "fsdp2", "ddp"]
UNCACHED = "cache.trunk=false"
BATCHNORM = "+model.batchnorm=true"
EVENTFUL = "model._target_=support.nets.Eventful"
SELECTORS = ["stem", "layer1", "layer2", "layer3", "head", "layer1.1", "layer2.0.conv", "fc.bias"]
ADAM = "{_target_:torch.optim.AdamW,lr:0.003,eps:0.001,weight_decay:0.1}"


def _overlap(first, second):
    return first[:6] == second[:6] or {first, second} == {"head", "fc.bias"}


def _random_phase(draw, is_first):
    always_thawed, *extra, to_freeze = draw.sample(SELECTORS, 4)
    thaw = [always_thawed, *extra[: draw.randint(0, 2)]]
    if is_first or _overlap(to_freeze, always_thawed):
        to_freeze = ""
    fields = [f"thaw:[{','.join(thaw)}]", f"freeze:[{to_freeze}]", f"steps:{draw.randint(1, 5)}"]
    fields += draw.choice([[], ["lr:0.02"], ["lr_scale:0.5"], [f"optim:{ADAM}"]])
    return "{" + ",".join(fields) + "}"


def _random_overrides(seed):
    draw = random.Random(seed)
    phases = [_random_phase(draw, index == 0) for index in range(draw.randint(2, 4))]
    engine = ["fsdp1", "fsdp2", "ddp", "fsdp1", "fsdp2", "single"][seed % 6]
    options = {
        "wrap": ["stages", "blocks", "size", "root"],
        "engine.sharding": ["full", "grad_op"] if "fsdp" in engine else ["full"],
        "engine.cpu_offload": [False, engine == "fsdp2"],
        "engine.activation_checkpointing": [False, True],
        "thaw.shape": ["cosine", "one_cycle", "constant"],
        "thaw.shape_over": ["run", "phase"],
        "data.batch_size": [12, 13],
        "train.accumulate": [1, 2],
        "train.clip_norm": ["null", 0.3],
        "train.label_smoothing": [0, 0.1],
        "train.class_weights": ["null", "balanced"],
        "train.mixup": [0, 0, 0.8],
    }
    return [
        *(f"{key}={draw.choice(values)}" for key, values in options.items()),
        f"engine={engine}",
        f"thaw.phases=[{','.join(phases)}]",
        f"seed={seed}",
        "optim=sgd",
        "optim.lr=0.05",
        "optim.weight_decay=0.05",
        "wrap.min_parameters=300",
        UNCACHED,
    ]


@pytest.mark.parametrize("seed", range(36))
def test_any_schedule_policy_and_engine_match_a_plain_loop(runs, two_ranks, three_ranks, seed):
    overrides = _random_overrides(seed)
    ranks = three_ranks if seed % 5 == 0 else two_ranks
    if "engine=single" in overrides:
        ranks = None
    run = runs.train("run", *overrides, on=ranks)
    expected = reference_weights(runs.config("run", *overrides))
    assert_same_weights(run.final_weights(), expected, 1e-5)
    phases = range(len(run.summary["phases"]))
    assert [event["phase"] for event in run.events("audit")] == list(phases)


@pytest.mark.parametrize("engine", DISTRIBUTED)
def test_a_norm_can_be_the_lowest_trainable_layer(runs, two_ranks, engine):
    overrides = (UNCACHED, "optim=sgd", "thaw.phases=[{thaw:[layer2.0.norm,head],steps:3}]")
    run = runs.train("run", *overrides, f"engine={engine}", on=two_ranks)
    expected = reference_weights(runs.config("run", *overrides))
    assert_same_weights(run.final_weights(), expected, 1e-5)


def test_adamw_keeps_its_state_across_thaws_and_batchnorm_its_frozen_statistics(runs):
    overrides = (UNCACHED, BATCHNORM, "+optim.eps=0.001")
    expected = reference_weights(runs.config("run", *overrides))
    assert_same_weights(runs.train("run", *overrides).final_weights(), expected, 1e-5)


@pytest.mark.parametrize(
    ("setting", "pretrained", "updated"),
    [
        ("thawed", True, [False, True]),
        ("all", True, [True, True]),
        ("new", True, [False, False]),
        ("new", False, [False, True]),
    ],
)
def test_which_batchnorm_layers_update(runs, setting, pretrained, updated):
    weights = Net(3, batchnorm=True).state_dict()
    for name in weights:
        if pretrained and "running_mean" in name:
            weights[name] += 0.1
    torch.save(weights, runs.folder / "start.pth")
    start = f"model.weights={runs.folder / 'start.pth'}"
    phases = "thaw.phases=[{thaw:[layer3,head],steps:3}]"
    run = runs.train("run", BATCHNORM, start, phases, f"train.update_batchnorm={setting}")
    means = ["layer1.0.norm.running_mean", "layer3.0.norm.running_mean"]
    assert [not run.final_weights()[name].equal(weights[name]) for name in means] == updated


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_engines_agree_with_batchnorm_and_recomputation(runs, two_ranks, precision):
    common = (BATCHNORM, "optim=sgd", f"precision={precision}", "engine.communication=fp32")
    expected = runs.train("plain", *common, "engine=ddp", on=two_ranks).final_weights()
    for engine in DISTRIBUTED:
        options = (f"engine={engine}", "engine.activation_checkpointing=true", "wrap=blocks")
        run = runs.train(engine, *common, *options, on=two_ranks)
        assert_same_weights(run.final_weights(), expected, 1e-6)


def test_bf16_is_in_use_and_stays_close_to_fp32(runs, two_ranks):
    exact = runs.train("fp32", "precision=fp32", "optim=sgd", on=two_ranks).final_weights()
    rounded = runs.train("bf16", "precision=bf16", "optim=sgd", on=two_ranks).final_weights()
    assert_same_weights(exact, rounded, 5e-3)
    assert not exact["fc.weight"].equal(rounded["fc.weight"])


def _fp16(*_):
    return "fp16"


@pytest.mark.parametrize("engine", DISTRIBUTED)
def test_the_loss_scale_falls_on_all_ranks_until_fp16_gradients_fit(runs, two_ranks, engine):
    overrides = ("optim=sgd", UNCACHED, f"engine={engine}", "train.clip_norm=0.5")
    patches = [("finetune_app.core.hardware.choose_precision", _fp16)]
    run = runs.train("run", *overrides, on=two_ranks, patches=patches)
    skipped = [event["step"] for event in run.events("skipped")]
    assert 0 < len(skipped) < 6
    expected = reference_weights(runs.config("run", *overrides), skipped)
    assert_same_weights(run.final_weights(), expected, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        ["engine=fsdp1"],
        ["engine=fsdp1", "engine.sharding=grad_op"],
        ["engine=fsdp2", "wrap=root"],
        ["engine=ddp"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_skipped_just_before_a_thaw_changes_nothing(runs, two_ranks, options, accumulate):
    skipped = [4, 7, 9]
    accident = {"ACCIDENT": "nan:" + ",".join(str(step * accumulate) for step in skipped)}
    overrides = ("optim=sgd", UNCACHED, *options, f"train.accumulate={accumulate}")
    run = runs.train("run", EVENTFUL, *overrides, on=two_ranks, environment=accident)
    assert [event["step"] for event in run.events("skipped")] == skipped
    expected = reference_weights(runs.config("run", *overrides), skipped)
    assert_same_weights(run.final_weights(), expected, 1e-5)


def test_a_skipped_batch_leaves_batchnorm_statistics_alone(runs):
    run = runs.train("run", EVENTFUL, BATCHNORM, UNCACHED, environment={"ACCIDENT": "nan:7"})
    assert all(tensor.isfinite().all() for tensor in run.final_weights().values())
    assert run.final_weights()["layer3.0.norm.num_batches_tracked"] == 8


def test_a_run_of_skipped_batches_stops_training_and_keeps_the_best_model(runs):
    with pytest.raises(TrainingError, match=r"3 skipped batches in a row.*lower optim\.lr"):
        runs.train(
            "run", EVENTFUL, "train.max_skipped=3", UNCACHED, environment={"ACCIDENT": "nan:5,6,7"}
        )
    assert (runs.folder / "run/model/model.safetensors").exists()
    assert '"status": "failed"' in (runs.folder / "run/summary.json").read_text()


def _held_shares(world, config):
    """For each phase, this rank's share of the bytes of the weights and of AdamW's two moments."""
    _, backbone, schedule = prepared(config, world)
    total = sum(parameter.numel() for parameter in backbone.module.parameters())
    strategy = choose_strategy(config, world)
    engine = Engine(backbone.module, backbone.layout, strategy, config, world, "fp32")
    optimizer = PhasedOptimizer(engine)
    shares = []
    for phase in schedule.phases:
        engine.set_trainable(phase.trainable)
        optimizer.enter(phase)
        engine.prepare(None, training=True)
        engine.model(torch.randn(2, 3, 32, 32)).sum().backward()
        optimizer.step([0.1] * len(phase.groups), skip=torch.tensor(False))
        parameters = {name: shard.parameter for name, shard in engine.shards.by_name.items()}
        with_gradients = {name for name, p in parameters.items() if p.grad is not None}
        assert with_gradients | optimizer.state().parameters.keys() <= set(phase.trainable)
        states = [
            value for state in optimizer.state().parameters.values() for value in state.values()
        ]
        storages = [local(t).untyped_storage() for t in (*engine.model.parameters(), *states)]
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        trainable = schedule.open_record(phase, 0).trainable_parameters
        shares.append(held / (4 * (total + 2 * trainable)))
        optimizer.zero_grad()
    return shares


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
def test_each_rank_holds_half_of_resnet50_and_nothing_for_frozen_stages(runs, two_ranks, engine):
    config = runs.config(
        "run",
        "model=resnet50",
        "model._target_=null",
        "model.pretrained=false",
        f"engine={engine}",
        "engine.keep_frozen=false",
        "thaw.phases=[{thaw:[head],steps:1},{thaw:[all],steps:1},{freeze:[layer1],steps:1}]",
    )
    for shares in two_ranks.call(_held_shares, config):
        assert shares == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.slow
def test_compiled_blocks_survive_more_thaws_than_the_recompile_limit(runs):
    compiled = []

    def backend(graph, _inputs):
        compiled.append(graph)
        return graph

    phases = ["{thaw:[layer3,head],freeze:[layer2],steps:2}", "{thaw:[layer2],steps:2}"] * 5
    overrides = (f"thaw.phases=[{','.join(phases)}]", "optim=sgd", UNCACHED)
    real_compile = torch.compile
    limits = {"recompile_limit": 1, "fail_on_recompile_limit_hit": True}
    with (
        mock.patch("torch.compile", lambda function: real_compile(function, backend=backend)),
        torch._dynamo.config.patch(limits),
    ):
        run = runs.train("run", *overrides, "engine.compile=true")
    assert len(compiled) >= 10
    assert_same_weights(
        run.final_weights(), reference_weights(runs.config("run", *overrides)), 1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["engine=single"], "4 unrelated models"),
        (["engine=ddp", "engine.sharding=hybrid"], "need fsdp1 or fsdp2"),
        (["engine.sharding=hybrid", "engine.shard_size=1"], "silently stops syncing"),
        (["engine.sharding=hybrid", "engine.shard_size=3"], "do not divide"),
        (["engine.cpu_offload=true"], "needs a GPU"),
        (["train.sync_batchnorm=true"], "needs GPUs"),
    ],
)
def test_combinations_that_cannot_be_right_are_refused(runs, overrides, reason):
    with pytest.raises(UserError, match=reason):
        choose_strategy(runs.config("run", *overrides), World(size=4, local_size=4))


def test_an_optimizer_that_needs_whole_matrices_is_refused_only_under_fsdp(runs):
    adafactor = "optim._target_=torch.optim.Adafactor"
    with pytest.raises(UserError, match="needs whole parameters"):
        train_here(World(), runs.config("sharded", adafactor, "engine=fsdp2"))
    whole = runs.train("whole", adafactor).final_weights()
    runs.train("resumed", adafactor, "run.max_steps=6")
    assert_same_weights(runs.train("resumed", adafactor).final_weights(), whole)
