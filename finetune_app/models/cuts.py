"""Find the stage boundaries at which a model's activations can be cached."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from finetune_app.models.names import is_within
from finetune_app.models.network import PREFIX, Cut, Network
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage


class _StageTracer(fx.Tracer):
    """Stays outside the stages' modules, so each is still called with its FSDP hooks."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__()
        self._whole = [PREFIX + module for stage in stages for module in stage.modules]

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(whole.startswith(f"{name}.") for whole in self._whole)


class _Recorder(fx.Interpreter):
    """Keeps each node's result, up to the first one that draws random numbers."""

    def __init__(self, network: nn.Module, graph: fx.Graph) -> None:
        super().__init__(network, graph=graph)
        self.values: dict[str, torch.Tensor] = {}
        self._random_state = torch.get_rng_state()

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, torch.Tensor) and torch.get_rng_state().equal(self._random_state):
            self.values[node.name] = value.clone()
        return value


def find_cuts(backbone: nn.Module, stages: Sequence[Stage], probe: Probe) -> list[Cut]:
    """The cuts from shallow to deep. A model whose forward cannot be traced has none."""
    network = Network(copy.deepcopy(backbone))  # tracing and train mode leave marks on a model
    attributes = set(vars(network))
    graphs, values = {}, {}
    try:
        for training in (False, True):
            network.train(training)
            for stage in stages:
                for module in stage.modules:
                    network.backbone.get_submodule(module).eval()
            graphs[training] = _StageTracer(stages).trace(network)
            with torch.no_grad():
                recorder = _Recorder(network, graphs[training])
                logits = recorder.run(probe.images.clone())
            values[training] = recorder.values
            if not training and not torch.allclose(logits, probe.logits, atol=1e-4):
                return []
    except Exception:  # tracing runs the user's code on proxies, which can fail in any way
        return []
    if set(vars(network)) != attributes:  # the trace froze a tensor that forward creates
        return []

    cuts: list[Cut] = []
    for count in range(1, len(stages)):
        above = [PREFIX + name for stage in stages[count:] for name in stage.parameters]
        for name in reversed(_bottlenecks(graphs[False], above)):
            in_eval, in_training = values[False].get(name), values[True].get(name)
            if in_eval is None or in_training is None or in_eval.shape[:1] != (1,):
                continue
            if name in _bottlenecks(graphs[True], above) and in_eval.equal(in_training):
                if not cuts or cuts[-1].node != name:
                    signature = hashlib.sha256(in_eval.numpy().tobytes()).hexdigest()
                    cuts.append(Cut(count, name, in_eval.numel(), signature, graphs))
                break
    return cuts


def _bottlenecks(graph: fx.Graph, trainable: Sequence[str]) -> list[str]:
    """The nodes before any use of these parameters whose result is all that later nodes need."""
    found = []
    unfinished: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        touches_model = node.op in ("call_module", "get_attr")
        if touches_model and any(is_within(name, str(node.target)) for name in trainable):
            break
        unfinished[node] = set(node.users)
        unfinished = {old: users - {node} for old, users in unfinished.items() if users - {node}}
        if list(unfinished) == [node] and node.op != "placeholder":
            found.append(node.name)
    return found
