"""What the product makes of the machine: its GPUs, its network, its memory, and exiting."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.ranks import TIMEOUT, Ranks, free_port

from finetune_app.core import hardware
from finetune_app.core.errors import UserError
from finetune_app.core.world import choose_gloo_interface, interface_towards, join_world

EXIT_WHILE_POLLING = """
import time
from finetune_app.core import world

world._POLL_SECONDS = 0
for _ in range(8):
    world._watch_for_failure(world.World())
time.sleep(0.1)
"""


def test_a_rank_exits_cleanly_while_it_watches_for_failures():
    subprocess.run([sys.executable, "-c", EXIT_WHILE_POLLING], timeout=TIMEOUT, check=True)


def test_gpus_that_are_visible_but_unusable_are_an_error():
    def too_old():
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    with (
        mock.patch("torch.cuda.is_available", too_old),
        mock.patch("torch.cuda.device_count", return_value=8),
        pytest.raises(UserError, match=r"(?s)8 GPU.*too old.*CUDA_VISIBLE_DEVICES="),
    ):
        join_world()


@pytest.mark.parametrize("open_device", [join_world, hardware.inference_device])
def test_a_gpu_without_kernels_gets_one_message(open_device):
    failure = RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA")
    with (
        mock.patch.multiple(
            "torch.cuda",
            is_available=lambda: True,
            device_count=lambda: 1,
            set_device=lambda _: None,
            get_device_name=lambda: "Tesla P100",
            get_device_capability=lambda: (6, 0),
            get_arch_list=lambda: ["sm_75", "sm_80"],
        ),
        mock.patch("torch.ones", side_effect=failure),
        pytest.raises(UserError, match=r"P100 \(sm_60\).*no kernel image.*\n.*sm_75, sm_80"),
    ):
        open_device()


def _uses_triton_without_a_compiler(world):
    os.environ.pop("CC", None)
    os.environ["PATH"] = ""
    hardware.tune_gpu()
    return torch.backends.python_native.triton.enabled


def _tf32_after_tuning(world):
    hardware.tune_gpu()
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


def _threads_with_a_quota_of_one_core(world):
    torch.set_num_threads(2)
    quota = "/sys/fs/cgroup/cpu.max"
    exists = os.path.exists
    with (
        mock.patch("os.path.exists", lambda path: path == quota or exists(path)),
        mock.patch("builtins.open", mock.mock_open(read_data="100000 100000")),
    ):
        hardware.tune(world, None)
        return torch.get_num_threads(), hardware.cores_per_rank(world)


@pytest.mark.skipif(sys.platform != "linux", reason="quotas are Linux's")
def test_fp32_keeps_its_digits_and_threads_keep_to_a_containers_quota(tmp_path):
    rank = Ranks(1, tmp_path)
    assert rank.call(_tf32_after_tuning) == [(False, False)]
    assert rank.call(_threads_with_a_quota_of_one_core) == [(1, 1)]
    rank.stop()


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="needs a newer torch")
def test_triton_is_left_out_where_it_could_not_compile(tmp_path):
    rank = Ranks(1, tmp_path)
    assert rank.call(_uses_triton_without_a_compiler) == [False]
    rank.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux for its interfaces")
@pytest.mark.parametrize(
    ("host_address", "rendezvous", "as_others_see_it", "expected"),
    [
        ("127.0.1.1", "192.0.2.1", "", "towards 192.0.2.1"),
        ("127.0.1.1", "127.0.1.1", "192.0.2.1", "towards 192.0.2.1"),
        ("127.0.1.1", "127.0.1.1", "", None),  # several agents on one machine
        ("192.0.2.2", "192.0.2.1", "", None),
    ],
)
def test_gloo_avoids_loopback_across_nodes(host_address, rendezvous, as_others_see_it, expected):
    store = dist.HashStore()
    store.set("rendezvous/1", as_others_see_it)
    with (
        mock.patch.dict(os.environ, {"MASTER_ADDR": "first"}, clear=True),
        mock.patch(
            "socket.gethostbyname", lambda host: rendezvous if host == "first" else host_address
        ),
        mock.patch("finetune_app.core.world.interface_towards", "towards {}".format),
    ):
        choose_gloo_interface(store, rank=0, size=2)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux for its interfaces")
def test_an_address_leads_to_its_interface(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    assert interface_towards("127.0.0.1") == "lo"


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_is_recognised(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        allocate(2**58)
    assert hardware.is_out_of_memory(raised.value)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    assert hardware.is_out_of_memory(torch.OutOfMemoryError())
    assert not hardware.is_out_of_memory(RuntimeError("shape mismatch"))
    assert not hardware.is_out_of_memory(UserError("No class is called 'out of memory'."))


def _is_preloaded(_world):
    return "support.preload" in sys.modules


def test_the_fork_server_has_done_its_imports(two_ranks):
    """It passes over a failed import in silence, and every rank would then start slowly."""
    assert two_ranks.call(_is_preloaded) == [True, True]
