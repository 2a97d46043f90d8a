"""Adapters: chosen by stage, equal to peft's, trained on every engine and merged on export."""

import pytest
import torch
from support.backbones import CLASSES, build, write
from support.runs import assert_same_weights

from finetune_app import load_model
from finetune_app.core.config import ModelConfig, PhaseConfig, ThawConfig
from finetune_app.core.config.schema import LoraConfig
from finetune_app.core.errors import UserError
from finetune_app.models.backbone import load_start, save_start
from finetune_app.training.phases import describe, select_parameters

MODELS = {
    "linear": ModelConfig("timm", "test_vit", pretrained=False, args={"depth": 4}),
    "convolution": ModelConfig("timm", "test_resnet", pretrained=False),
    "reads its qkv weight": ModelConfig(
        "timm", "beit_base_patch16_224", pretrained=False, args={"depth": 2, "embed_dim": 24}
    ),
}


def trained(tmp_path, config):
    torch.manual_seed(0)
    backbone = build(tmp_path, config, adapters=True)
    for parameter in backbone.module.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    return backbone


@pytest.mark.parametrize("kind", MODELS)
def test_adapters_start_without_effect_and_merge_exactly(tmp_path, kind):
    plain, adapted = (
        (torch.manual_seed(0), build(tmp_path, MODELS[kind], adapters=flag))[1]
        for flag in (False, True)
    )
    assert adapted.probe.logits.equal(plain.probe.logits)
    assert adapted.layout.blocks == plain.layout.blocks
    for ours, theirs in zip(adapted.layout.stages, plain.layout.stages, strict=True):
        assert (ours.name, ours.base) == (theirs.name, theirs.base)
        assert ours.adapters <= adapted.probe.used_parameters

    save_start(tmp_path, backbone := trained(tmp_path, MODELS[kind]), CLASSES)
    merged = load_model(write(tmp_path / "model", load_start(tmp_path, MODELS[kind])))
    assert merged.state_dict().keys() == plain.module.state_dict().keys()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(merged(images), backbone.module(images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_adapters_compute_what_peft_s_do(tmp_path, kind):
    peft = pytest.importorskip("peft")
    backbone = trained(tmp_path, MODELS[kind])
    layers, weights = backbone.architecture.adapters.layers, backbone.module.state_dict()
    reference = build(tmp_path, MODELS[kind]).module
    reference.load_state_dict(weights, strict=False)
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers), reference
    )
    for name in layers:
        layer = reference.get_submodule(name)
        for part, theirs in (("down", layer.lora_A.default), ("up", layer.lora_B.default)):
            theirs.weight.data = weights[f"{name}.lora_adapter.{part}"].view_as(theirs.weight)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(backbone.module(images), reference.eval()(images))


@pytest.mark.parametrize(
    ("selectors", "described"),
    [
        (["lora"], [f"blocks.{n} (lora)" for n in range(4)]),
        (["lora:top:50%"], ["blocks.2 (lora)", "blocks.3 (lora)"]),
        (["lora:blocks.1", "head"], ["blocks.1 (lora)", "head"]),
        (["lora:blocks.0.attn", "blocks.0.norm1"], ["blocks.0 (part)"]),
    ],
)
def test_selectors_choose_adapters_by_stage(tmp_path, selectors, described):
    stages = build(tmp_path, MODELS["linear"], adapters=True).layout.stages
    assert ThawConfig([PhaseConfig(thaw=selectors)]).uses_adapters
    assert describe(select_parameters(selectors, stages), stages) == described


def test_other_selectors_mean_base_weights(tmp_path):
    config = ModelConfig("timm", "test_vit", pretrained=False, lora=LoraConfig(layers=["*.qkv"]))
    backbone = build(tmp_path, config, adapters=True)
    assert backbone.architecture.adapters.layers == [f"blocks.{n}.attn.qkv" for n in range(6)]
    selectors, stages = ["all", "top:50%", "blocks.*", "blocks.1.attn.qkv"], backbone.layout.stages
    assert not ThawConfig([PhaseConfig(thaw=selectors)]).uses_adapters
    plain = build(tmp_path, config).module
    assert select_parameters(selectors, stages) == dict(plain.named_parameters()).keys()
    with pytest.raises(UserError, match="'lora:head' names no adapter"):
        select_parameters(["lora:head"], stages)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_two_ranks_train_adapters_as_one_does(runs, two_ranks, engine):
    settings = (
        "thaw.phases=[{thaw:[head],steps:1},{thaw:['lora:layer3'],steps:1},{thaw:[lora],steps:2}]",
        *("optim=sgd", "optim.lr=0.1", "train.select=loss"),
    )
    alone = runs.train("alone", *settings)
    run = runs.train("run", *settings, f"engine={engine}", on=two_ranks)
    assert [event["passed"] for event in run.events("audit")] == [True] * 3
    assert_same_weights(merged := run.best_weights(), alone.best_weights(), 1e-5)
    start = load_start(run.path / "start", runs.config("run", *settings).model).module.state_dict()
    moved = {name for name in merged if not merged[name].equal(start[name])}
    adapted = {name for name in merged if name.startswith("layer") and name.endswith("conv.weight")}
    assert moved == adapted | {"fc.weight", "fc.bias"}
