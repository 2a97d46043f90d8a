"""What FSDP sends between two ranks, and that sending less changes no result."""

import copy
import sys

import pytest
import torch
from support.runs import assert_same_weights
from support.traffic import bytes_received, last_step_bytes
from torch import nn

from finetune_app.core.config import EngineConfig, TrainConfig
from finetune_app.core.world import World
from finetune_app.engines.gathering import Gathering, keeps_frozen, rounded_by_autocast
from finetune_app.engines.strategy import Strategy, small_batch_warnings, wrap
from finetune_app.engines.trainable import named_parameters, set_trainable

FSDP = ["fsdp1", "fsdp2"]
# Wide enough for its convolutions to dwarf its norms, as in a real model.
WIDE = ("+model.width=31", "+model.batchnorm=true", "cache.trunk=false")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux for the bytes")


@pytest.mark.parametrize(
    "options",
    [
        ["engine=fsdp1", "precision=bf16"],
        pytest.param(["engine=fsdp1", "engine.sharding=grad_op"], marks=pytest.mark.slow),
        ["engine=fsdp2", "precision=bf16"],
    ],
    ids=" ".join,
)
def test_keeping_frozen_units_changes_no_number(runs, two_ranks, options):
    """Thaw past a frozen stage, refreeze what has moved, and go back to the best weights."""
    phases = "thaw.phases=[{thaw:[layer1,head],steps:2},{thaw:[layer2],freeze:[layer1],steps:2},"
    phases += "{thaw:[all],freeze:[layer2],restore_best:true,steps:2}]"
    kept, gathered = (
        runs.train(keep, *WIDE, *options, phases, f"engine.keep_frozen={keep}", on=two_ranks)
        for keep in ("true", "false")
    )
    assert_same_weights(kept.final_weights(), gathered.final_weights())
    losses = [[event["loss"] for event in run.events("validation")] for run in (kept, gathered)]
    assert losses[0] == losses[1]


@on_linux
@pytest.mark.parametrize("engine", FSDP)
def test_a_bf16_step_with_a_frozen_trunk_sends_far_less(runs, two_ranks, engine):
    def sent(name, *options):
        phases = "thaw.phases=[{thaw:[layer3,head],steps:3}]"
        config = runs.config(name, *WIDE, phases, "precision=bf16", f"engine={engine}", *options)
        return two_ranks.call(last_step_bytes, config)[0]

    plain = sent("plain", "engine.keep_frozen=false", "engine.communication=fp32")
    assert 0 < sent("default") < 0.35 * plain


def _block():
    return nn.Sequential(nn.Linear(61, 61), nn.BatchNorm1d(61), nn.LayerNorm(61))


def _layers():
    torch.manual_seed(0)
    model = nn.Sequential(_block(), _block(), nn.Linear(61, 61))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def _outputs_and_bytes(world, engine):
    config = EngineConfig()
    plain = _layers()
    network = copy.deepcopy(plain)
    inputs = torch.randn(4, 61)
    rounded = rounded_by_autocast(network)
    model = wrap(network, [network[0], network[1]], Strategy(engine, world.size), config, world)
    wrapped = named_parameters(model)
    Gathering(model, world.size, config, world).use_16_bits({wrapped[name] for name in rounded})
    received = []
    for autocast in (True, True, False):
        world.barrier()
        before = bytes_received()
        world.barrier()
        with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            assert model(inputs).equal(plain(inputs))
        received.append(bytes_received() - before)
    assert_same_weights(list(network.buffers()), list(plain.buffers()))
    return received


@on_linux
@pytest.mark.parametrize("engine", FSDP)
def test_gathering_in_16_bits_gives_exactly_the_outputs_of_autocast(three_ranks, engine):
    for _, in_16_bits, in_32_bits in three_ranks.call(_outputs_and_bytes, engine):
        assert in_16_bits < 0.6 * in_32_bits


class _Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(200, 200)
        self.down = nn.Linear(200, 1, bias=False)
        self.up = nn.Parameter(torch.ones(200))

    def forward(self, x):
        return torch.tanh(self.base(x) + self.down(x) * self.up)


def _train_adapters(world):
    torch.manual_seed(0)
    plain = nn.Sequential(_Adapted(), _Adapted())
    batches = torch.randn(4, 4, 200)
    network = copy.deepcopy(plain)
    adapters = [p for name, p in network.named_parameters() if "base" not in name]
    model = wrap(network, [network[0]], Strategy("fsdp1", 2), EngineConfig(), world, adapters)
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (model, plain)]
    gradient_sizes = []
    adapters_only = ["*.up", "*.down"]
    for patterns, batch in zip([adapters_only, adapters_only, "*", "*"], batches, strict=True):
        for net, inputs in ((model, batch.chunk(2)[world.rank]), (plain, batch)):
            set_trainable(net, patterns)(inputs).square().mean().backward()
        gradients = [p.grad.untyped_storage() for p in model.parameters() if p.grad is not None]
        gradient_sizes.append(max(storage.nbytes() for storage in gradients))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model(batch), plain(batch))
    return gradient_sizes


def test_fsdp1_computes_no_gradient_for_the_base_of_an_adapter(two_ranks):
    for with_adapters, _, with_all, _ in two_ranks.call(_train_adapters):
        assert with_adapters < with_all / 50


@pytest.mark.slow
def test_adapters_train_inside_recomputed_blocks_that_stay_gathered(runs, two_ranks):
    settings = ("thaw.phases=[{thaw:[lora,head],steps:3}]", "optim=sgd", "optim.lr=0.1")
    expected = runs.train("alone", *settings).final_weights()
    for engine in FSDP:
        options = (f"engine={engine}", "engine.activation_checkpointing=true")
        run = runs.train(engine, *settings, *options, on=two_ranks)
        assert_same_weights(run.final_weights(), expected, 1e-5)


def test_frozen_units_are_kept_only_where_memory_allows():
    cpu = torch.device("cpu")
    assert keeps_frozen(EngineConfig(), 10**6, cpu)
    assert not keeps_frozen(EngineConfig(), 10**13, cpu)
    assert not keeps_frozen(EngineConfig(cpu_offload=True), 10**6, cpu)
    assert keeps_frozen(EngineConfig(keep_frozen="True"), 10**13, cpu)


@pytest.mark.parametrize(
    ("device", "batch_size", "train", "expected"),
    [
        ("cuda", 32, TrainConfig(), ["only 4 images at a time, which", "to 128 or more"]),
        ("cuda", 32, TrainConfig(sync_batchnorm=True), ["to 128 or more"]),
        ("cuda", 128, TrainConfig(), []),
        ("cpu", 64, TrainConfig(), []),
        ("cpu", 64, TrainConfig(accumulate=2), ["update_batchnorm=new"]),
    ],
)
def test_a_small_share_of_the_batch_is_warned_of(device, batch_size, train, expected):
    warnings = small_batch_warnings(
        batch_size, train, True, World(size=8, device=torch.device(device))
    )
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))
