"""Learn how a model runs from one forward pass, since its attributes' order can mislead."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from finetune_app.runtime.errors import UserError, first_line


@dataclass(frozen=True)
class Probe:
    images: torch.Tensor
    logits: torch.Tensor
    calls: list[str]  # the modules that ran, in the order in which they first did
    used_parameters: set[str]
    conv_before_norm: dict[str, str]  # BatchNorm -> the convolution whose output it takes
    norm_is_new: dict[str, bool]  # BatchNorm -> whether it has no statistics yet


def probe_model(model: nn.Module, image_size: int, classes: int) -> Probe:
    images = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    images = images.contiguous(memory_format=torch.channels_last)
    calls: dict[str, None] = {}
    conv_outputs: dict[str, torch.Tensor] = {}
    pairs: dict[str, str] = {}

    def entering(name: str, module: nn.Module, inputs: tuple[object, ...]) -> None:
        calls[name] = None
        for conv, output in conv_outputs.items():
            if isinstance(module, nn.BatchNorm2d) and inputs and inputs[0] is output:
                pairs[name] = conv

    def leaving(name: str, module: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            conv_outputs[name] = output

    hooks = []
    for name, module in model.named_modules():
        hooks.append(module.register_forward_pre_hook(partial(entering, name)))
        hooks.append(module.register_forward_hook(partial(leaving, name)))
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    try:
        logits = model.eval()(images.clone())
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The model fails on a {image_size} px image (data.image_size): {first_line(error)}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(logits, torch.Tensor) or logits.shape != (1, classes):
        found = tuple(logits.shape[1:]) if isinstance(logits, torch.Tensor) else type(logits)
        raise UserError(f"The model must give {classes} scores an image, one a class, not {found}.")
    means = {name: getattr(module, "running_mean", None) for name, module in model.named_modules()}
    is_new = {name: not mean.any() for name, mean in means.items() if mean is not None}
    used = _used_parameters(model, logits)
    return Probe(images, logits.detach(), list(calls), used, pairs, is_new)


def _used_parameters(model: nn.Module, logits: torch.Tensor) -> set[str]:
    seen, pending = set(), [logits.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return {name for name, parameter in model.named_parameters() if id(parameter) in leaves}
