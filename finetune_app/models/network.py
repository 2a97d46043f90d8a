"""The module that the engines wrap: a backbone that can also start from a cut."""

from dataclasses import dataclass

import torch
from torch import fx, nn

PREFIX = "backbone."


@dataclass(frozen=True, eq=False)
class Cut:
    """A place that all data flows through, with whole stages below it."""

    frozen_stages: int
    node: str
    elements: int  # in one image's activations
    signature: str  # of the activations for a fixed image, so it follows the code of the trunk
    graphs: dict[bool, fx.Graph]  # the whole model's, by training mode


def segment(graph: fx.Graph, start: Cut | None, stop: Cut | None) -> fx.Graph:
    """The part of the graph between two cuts. None stands for the input or the output."""
    nodes = list(graph.nodes)
    names = [node.name for node in nodes]
    first = names.index(start.node) if start else 0
    last = names.index(stop.node) if stop else len(nodes) - 1
    part = fx.Graph()
    copies = {nodes[first]: part.placeholder("inputs")}
    for node in nodes[first + 1 : last + 1]:
        copies[node] = part.node_copy(node, copies.__getitem__)
    if stop:
        part.output(copies[nodes[last]])
    return part


class Network(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self._from_cut: dict[bool, fx.Interpreter] = {}

    def start_from(self, cut: Cut | None) -> None:
        """Take that cut's activations as input from now on, or images again."""
        # An interpreter looks modules up as it runs, so it goes through FSDP's wrappers.
        self._from_cut = {
            training: fx.Interpreter(self, graph=segment(graph, cut, None))
            for training, graph in (cut.graphs if cut else {}).items()
        }

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        run = self._from_cut[self.training].run if self._from_cut else self.backbone
        logits: torch.Tensor = run(inputs)
        return logits
