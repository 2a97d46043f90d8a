"""`set_trainable` in a user's own loop, on a model that they wrapped themselves."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from support.ranks import RankFailure, Ranks
from support.runs import do_nothing
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from finetune_app import set_trainable

WRAPPERS = ["fsdp1", "fsdp1 grad_op", "fsdp1 flat", "fsdp2", "fsdp2 grad_op", "ddp", "ddp static"]
BEFORE_THAW = ["step", "no_grad", "no backward"]
# Thaw, thaw past a frozen layer, refreeze, and thaw again.
SCHEDULE = [[3], [2, 3], [0, 2, 3], [1], [1, 2, 3]]


def _layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)))


def _wrap(model, wrapper, units, world, **options):
    if wrapper.startswith("ddp"):
        return DistributedDataParallel(model, static_graph="static" in wrapper, **options)
    if wrapper.startswith("fsdp1"):
        sharding = "SHARD_GRAD_OP" if "grad_op" in wrapper else "FULL_SHARD"
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            sharding_strategy=fsdp.ShardingStrategy[sharding],
            device_id=torch.device("cpu"),
            use_orig_params="flat" not in wrapper,
        )
    mesh = init_device_mesh("cpu", (world.size,))
    for unit in units:
        fsdp.fully_shard(unit, mesh=mesh, reshard_after_forward="grad_op" not in wrapper, **options)
    return fsdp.fully_shard(model, mesh=mesh, **options)


def _weight_error(world, wrapper, unit_per_layer, before_thaw, stock=False):
    """The largest difference from one process. `stock` thaws by `requires_grad_` alone."""
    reference = _layers()
    reference[:3].requires_grad_(False)
    plain = copy.deepcopy(reference)
    layers = list(plain)
    model = _wrap(plain, wrapper, layers if unit_per_layer else layers[1::2], world)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.5) for net in (model, reference)]
    for trainable in SCHEDULE:
        batches = torch.randn(3, 2 * world.size, 5)
        if before_thaw != "step":
            with torch.set_grad_enabled(before_thaw == "no backward"):
                model(batches[0])
        for index in range(4):
            reference[index].requires_grad_(index in trainable)
            if stock:
                layers[index].requires_grad_(index in trainable)
        if not stock:
            model = set_trainable(model, [str(index) for index in trainable])
        for batch in batches[1:]:
            model(batch.chunk(world.size)[world.rank]).square().mean().backward()
            reference(batch).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return max((weights[key] - w).abs().max().item() for key, w in reference.state_dict().items())


def _all_errors(world, wrapper):
    layouts = [True] if "flat" in wrapper else [True, False]
    before_thaw = BEFORE_THAW
    if "static" in wrapper:  # a static graph needs every forward pass to have its backward pass
        before_thaw = ["step", "no_grad"]
    cases = itertools.product(layouts, before_thaw)
    return {case: _weight_error(world, wrapper, *case) for case in cases}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    ranks = Ranks(1, tmp_path_factory.mktemp("rank"))
    yield ranks
    ranks.stop()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("ranks", ["one_rank", "two_ranks", "three_ranks"])
def test_thawing_and_refreezing_match_one_process(request, ranks, wrapper):
    for errors in request.getfixturevalue(ranks).call(_all_errors, wrapper):
        assert {case: error for case, error in errors.items() if not error < 1e-6} == {}


def _thaw_root_after_training(world, optimizer_has_all):
    """The first call of set_trainable comes after steps with a frozen root unit."""
    reference = _layers()
    reference[:3].requires_grad_(False)
    plain = copy.deepcopy(reference)
    model = _wrap(plain, "fsdp1", [plain[3]], world)
    first = model if optimizer_has_all else plain[3]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.5) for net in (first, reference)]
    for step, batch in enumerate(torch.randn(5, 2, 5)):
        if step == 3:
            set_trainable(model, "*")
            reference.requires_grad_(True)
            if not optimizer_has_all:
                optimizers[0] = torch.optim.SGD(model.parameters(), lr=0.5)
        for net, optimizer in zip((model, reference), optimizers, strict=True):
            net(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return (model(batch) - reference(batch)).abs().max().item()


@pytest.mark.parametrize("optimizer_has_all", [True, False])
def test_a_lone_rank_thaws_a_root_unit_that_has_trained_frozen(one_rank, optimizer_has_all):
    assert one_rank.call(_thaw_root_after_training, optimizer_has_all)[0] < 1e-6


@pytest.mark.xfail(
    reason="a fault of stock torch; a pass means that its repair may no longer be needed",
    raises=(AssertionError, RankFailure),
    strict=False,
)
@pytest.mark.parametrize(
    "case", [("fsdp1", True, "no backward"), ("fsdp2", False, "no_grad"), ("ddp", True, "step")]
)
def test_stock_torch_thaws_without_our_repairs(two_ranks, case):
    assert max(two_ranks.call(_weight_error, *case, True)) < 1e-6


def _ddp_after_thaw(world):
    calls = []

    def counting(state, bucket):
        calls.append(bucket.buffer().numel())
        return allreduce_hook(state, bucket)

    model = set_trainable(_layers(), ["3"])
    model = _wrap(model, "ddp", [], world, find_unused_parameters=True, bucket_cap_mb=3)
    model.register_comm_hook(None, counting)
    model = set_trainable(model, ["2", "3"])
    model(torch.ones(1, 5)).sum().backward()
    with pytest.raises(ValueError, match="at least one trainable"):
        set_trainable(model, [])
    return model.find_unused_parameters, model.bucket_bytes_cap, sum(calls)


def test_ddp_keeps_its_options_and_communication_hook(two_ranks):
    assert two_ranks.call(_ddp_after_thaw) == [(True, 3 * 2**20, 60)] * 2


def _cut_through_flat_parameter(world):
    model = _wrap(_layers(), "fsdp1 flat", [], world)
    with pytest.raises(ValueError, match=r"3\.0\.weight and 0\.0\.weight share.*use_orig_params"):
        set_trainable(model, ["3"])
    return [parameter.requires_grad for parameter in model.parameters()]


def test_a_flat_parameter_cannot_be_cut_and_stays_as_it_was(two_ranks):
    assert two_ranks.call(_cut_through_flat_parameter) == [[True]] * 2


def _reduced_gradient(world):
    model = set_trainable(_layers(), ["3"])
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = _wrap(model, "fsdp2", list(model), world, mp_policy=policy)
    model(torch.ones(1, 5)).sum().backward()
    set_trainable(model, ["2", "3"])
    model(torch.full((1, 5), 1.0 + 2 * world.rank)).sum().backward()
    return model[2][0].weight.grad.full_tensor().tolist()


def test_a_unit_frozen_at_first_still_reduces_in_fp32(two_ranks):
    gradient = torch.tensor(two_ranks.call(_reduced_gradient)[0])
    assert not gradient.equal(gradient.bfloat16().float())


def _with_renamed_internals(world):
    model = _layers()
    model = _wrap(model, "fsdp1", list(model), world)
    model(torch.ones(1, 5)).sum().backward()
    hook = "torch.distributed.fsdp._runtime_utils._register_post_backward_hook"
    with mock.patch(hook, do_nothing), pytest.raises(RuntimeError) as raised:
        set_trainable(model, ["3"])
    return str(raised.value)


def test_changed_private_names_fail_loudly(two_ranks):
    assert "private names have changed" in two_ranks.call(_with_renamed_internals)[0]


def _trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["blocks.1"], ["blocks.1.weight", "blocks.1.bias"]),
        ("blocks.10.bias", ["blocks.10.bias"]),
        (["blocks.1?.weight", "*.2.bias"], ["blocks.2.bias", "blocks.10.weight"]),
        ([], []),
    ],
)
def test_exactly_the_named_parameters_become_trainable(patterns, expected):
    model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(1, 1) for _ in range(11))})
    assert _trainable(set_trainable(model, patterns)) == expected


def test_names_see_through_compile_and_checkpoint_wrappers():
    model = _layers()
    model[1] = checkpoint_wrapper(model[1])
    set_trainable(torch.compile(model), ["1.0.bias"])
    assert [p.requires_grad for p in model.parameters()] == [i == 3 for i in range(8)]


def test_a_typo_offers_the_nearest_names_and_changes_nothing():
    model = nn.ModuleDict({"layer4": nn.Linear(1, 1), "fc": nn.Linear(1, 1)})
    with pytest.raises(ValueError, match=r"'layr4' matches no.*Nearest: layer4"):
        set_trainable(model, ["fc", "layr4"])
    assert len(_trainable(model)) == 4


def test_freezing_drops_a_gradient_that_the_optimizer_would_apply():
    model = _layers()
    model(torch.ones(1, 5)).sum().backward()
    set_trainable(model, ["3"])
    assert [p.grad is not None for p in model.parameters()] == [False] * 6 + [True] * 2
