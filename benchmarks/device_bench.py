"""What the parts of device_check.py share: ranks on the device, images, and the CPU to compare."""

import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from support.commands import command
from support.devices import DeviceRanks
from support.photos import make_photos
from support.runs import Run, Runs
from torch.nn.modules.module import register_module_forward_pre_hook

from finetune_app.core.world import World

Part = Callable[["Bench"], Mapping[str, Any] | None]  # raises, or gives its figures

FITTED = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
FITTED_THEN_THAWED = "thaw.phases=[{thaw:[head],solve:auto,steps:2},{thaw:[top:50%],steps:4}]"


class Bench:
    def __init__(
        self,
        devices: DeviceRanks,
        folder: Path,
        weights: Sequence[Path] = (),
        deadline: float = math.inf,
    ) -> None:
        self.devices = devices
        self.weights = weights
        self.deadline = deadline
        self._folder = folder
        self.photos = folder / "photos"
        make_photos(self.photos / "train", {"blue": 20, "green": 16, "red": 12}, seed=0)
        self.held_out = make_photos(self.photos / "val", {"blue": 5, "green": 4, "red": 4}, seed=1)
        self.runs = self._new_runs()

    def check(self, parts: Mapping[str, Part], wanted: Collection[str]) -> dict[str, Any]:
        results: dict[str, dict[str, Any]] = {}
        for name, part in parts.items():
            if name in wanted and time.monotonic() <= self.deadline:
                print(f"Checking {name}", file=sys.stderr, flush=True)
                results[name] = self._run_part(part)
            else:
                results[name] = {"status": "not_run"}
        failed = [name for name in parts if results[name]["status"] == "failed"]
        not_run = [name for name in parts if results[name]["status"] == "not_run"]
        passed = not failed and not not_run
        return {"passed": passed, "failed": failed, "not_run": not_run, "parts": results}

    def _run_part(self, part: Part) -> dict[str, Any]:
        started = time.monotonic()
        self.runs = self._new_runs()
        try:
            result = {"status": "passed", **(part(self) or {})}
        except Exception:  # the other parts are still worth having
            result = {"status": "failed", "error": traceback.format_exc()}
        return result | {"seconds": round(time.monotonic() - started, 1)}

    def _new_runs(self) -> Runs:
        return Runs(Path(tempfile.mkdtemp(dir=self._folder)), self.photos)

    @cached_property
    def model(self) -> Path:
        """A run of the CPU's."""
        return self._new_runs().train("run", FITTED).path

    def train(self, *overrides: str, engine: str = "single", **options: Any) -> Run:
        on = self.devices.of(engine)
        run = self.runs.train("device", f"engine={engine}", *overrides, on=on, **options)
        assert run.events("start")[0]["device"] != "cpu"
        return run

    def train_as_on_the_cpu(self, *overrides: str, engine: str = "single") -> tuple[Run, Run]:
        """Under SGD, which does not magnify rounding as Adam does. Returns both runs."""
        overrides = (FITTED_THEN_THAWED, "optim=sgd", "cache.trunk=true", *overrides)
        on_device = self.train(*overrides, engine=engine)
        on_cpu = self.runs.train("cpu", *overrides)
        weights = on_device.final_weights()
        start = load_file(on_cpu.path / "start/model.safetensors")
        for name, expected in on_cpu.final_weights().items():
            off = (weights[name] - expected).double().norm()
            moved = (start[name] - expected).double().norm()
            assert off <= 0.03 * moved + 1e-5, f"{name} is off by {off / moved:.0%} of its change"
        assert_same_loss(on_device, on_cpu)
        return on_device, on_cpu

    def command(self, *words: object, uses_the_device: bool = True) -> str:
        """What `finetune-app` prints."""
        [(output, used)] = self.devices.one.call(_command, words)
        assert used or not uses_the_device, "No model ran on the device."
        return output

    def command_on_the_cpu(self, *words: object) -> str:
        cpu = torch.device("cpu")
        with mock.patch("finetune_app.core.hardware.inference_device", return_value=cpu):
            return command(*words).out


def assert_same_loss(on_device: Run, on_cpu: Run) -> None:
    loss = on_device.summary["validation"]["loss"]
    torch.testing.assert_close(loss, on_cpu.summary["validation"]["loss"], rtol=0.01, atol=1e-3)


def _command(_world: World, words: Sequence[object]) -> tuple[str, bool]:
    """As a lone process, though in one that is a rank, and must stay one."""
    devices = set()

    def note(_module: object, inputs: tuple[Any, ...]) -> None:
        devices.update(x.device.type for x in inputs if isinstance(x, torch.Tensor))

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(World, "leave"),
        register_module_forward_pre_hook(note),
    ):
        del os.environ["RANK"]
        return command(*words).out, bool(devices - {"cpu", "meta"})
