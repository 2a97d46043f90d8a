"""Find the stage boundaries at which a model's activations can be cached, by trying them."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from finetune_app.heads.attach import design_of
from finetune_app.models.mapped import structural_copy
from finetune_app.models.modes import evaluating_modules
from finetune_app.models.names import is_within, lineage
from finetune_app.models.network import Cut, Network
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage
from finetune_app.runtime.errors import first_line


class CutFinder:
    """Tries a boundary only when it is asked for, since each try is two forward passes."""

    def __init__(self, backbone: nn.Module, stages: Sequence[Stage], probe: Probe) -> None:
        self._stages, self._probe = stages, probe
        self._network = Network(structural_copy(backbone)).requires_grad_(False)
        self._modules = dict(self._network.backbone.named_modules())
        self._images = torch.cat([probe.images, probe.images.flip(-1) / 2])
        self._found: dict[int, Cut | str] = {}

    def deepest(self, frozen_stages: int) -> Cut | str:
        """The deepest cut with at most that many stages below it, or why there is none."""
        if not frozen_stages:
            return "no frozen stage lies below the trainable ones"
        for count in range(frozen_stages, 0, -1):
            if count not in self._found:
                self._found[count] = self._find(count)
            if isinstance(self._found[count], Cut):
                return self._found[count]
        return f"the model cannot be cut, as {self._found[frozen_stages]}"

    def _find(self, count: int) -> Cut | str:
        calls, design = self._probe.calls, design_of(self._network.backbone)
        if design and count < len(self._stages) - 1:
            if design.size != design.tile:
                return "its stages take one tile at a time"
            if len(design.taps) > 2:
                return "its head also reads the first stages"
        below = [module for stage in self._stages[:count] for module in stage.modules]
        above = [module for stage in self._stages[count:] for module in stage.modules]
        first, last = max(map(calls.index, below)), min(map(calls.index, above))
        problems = []
        # The last place comes first: after pooling there is least to store.
        for module in reversed(calls[first + 1 : last + 1]):
            if set(lineage(module)).isdisjoint(below):
                try:
                    with torch.random.fork_rng([]):
                        found = self._try(count, module, below)
                except Exception as error:  # the user's code can fail in any way on stand-ins
                    found = f"starting at {module} fails: {first_line(error)}"
                if isinstance(found, Cut):
                    return _for_size(found, design.size) if design and design.size else found
                problems.append(found)
        return problems[0] if problems else "its stages do not run one after another"

    def _try(self, count: int, module: str, below: Sequence[str]) -> Cut | str:
        upper = [name for stage in self._stages[count:] for name in stage.parameters]
        tied = {id(self._network.backbone.get_parameter(name)) for name in upper}
        for name, parameter in self._network.backbone.named_parameters(remove_duplicate=False):
            if id(parameter) in tied and any(is_within(name, lower) for lower in below):
                return f"{name} is tied to a parameter above {module}"
        outputs, logits = self._reference
        skipped = {name: outputs[name] for name in below}
        cut = Cut(count, module, self._probe.images.to("meta"), skipped)

        self._network.eval()
        activations = self._run(self._images, None, cut)
        if not isinstance(activations, torch.Tensor) or activations.shape[:1] != (2,):
            return f"the input of {module} is not one tensor with a row for each image"
        if not torch.allclose(self._run(activations, cut, None), logits, rtol=1e-3, atol=1e-4):
            return f"data also flows around {module}"

        self._network.train()
        for name in evaluating_modules(self._modules, self._stages, self._probe, upper, "thawed"):
            self._modules[name].training = False
        for name in self._probe.norm_is_new:  # so that this trial leaves their statistics alone
            if self._probe.calls.count(name) and self._is_after(name, module):
                self._modules[name].training = False
        random_state = torch.get_rng_state()
        in_training = self._run(self._images, None, cut)
        if not (torch.get_rng_state().equal(random_state) and in_training.equal(activations)):
            return f"what comes before {module} is random or differs in training"
        if not self._run(activations, cut, None).isfinite().all():
            return f"in training, data also flows around {module}"
        return replace(
            cut,
            elements=activations[0].numel(),
            channels_last=activations.ndim == 4 and not activations.is_contiguous(),
            signature=hashlib.sha256(activations.numpy().tobytes()).hexdigest(),
        )

    def _is_after(self, name: str, module: str) -> bool:
        return self._probe.calls.index(name) >= self._probe.calls.index(module)

    @torch.no_grad()
    def _run(self, inputs: torch.Tensor, start: Cut | None, stop: Cut | None) -> torch.Tensor:
        self._network.start, self._network.stop = start, stop
        outputs: torch.Tensor = self._network(inputs.clone())
        return outputs

    @cached_property
    def _reference(self) -> tuple[dict[str, Any], torch.Tensor]:
        """The form of what each stage's modules return for one image, and the logits for two."""
        outputs: dict[str, Any] = {}

        def note(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
            outputs.setdefault(name, tree_map_only(torch.Tensor, lambda t: t.to("meta"), output))

        self._network.eval()
        with ExitStack() as hooks:
            for name in (module for stage in self._stages for module in stage.modules):
                hooks.enter_context(self._modules[name].register_forward_hook(partial(note, name)))
            self._run(self._probe.images, None, None)
        return outputs, self._run(self._images, None, None)


def _for_size(cut: Cut, size: list[int]) -> Cut:
    """From a tile to the whole input."""
    image = cut.image.new_empty(*cut.image.shape[:2], *size)
    if image.shape == cut.image.shape:
        return cut
    return replace(cut, image=image, elements=cut.elements * image.numel() // cut.image.numel())
