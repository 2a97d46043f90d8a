"""transformers checkpoints go in, and folders come out that plain transformers reads the same."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.backbones import CLASSES, build, write
from support.runs import assert_same_weights

from finetune_app import load_model
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.models.backbone import load_start, save_start

hf = pytest.importorskip("transformers")

VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "image_size": 32,
    "patch_size": 8,
}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TOWERS = {"vision_config": VIT, "text_config": TEXT}
CONVOLUTIONS = {"hidden_sizes": [8, 8, 16], "depths": [1, 2, 1]}
SWIN = {"embed_dim": 8, "depths": [1, 2, 1], "num_heads": [1, 2, 2], "window_size": 2}
# A checkpoint's class, and its config.
CHECKPOINTS = {
    "ViTForImageClassification": VIT | {"num_labels": 3},
    "ViTModel": VIT,
    "ViTForMaskedImageModeling": VIT | {"encoder_stride": 8},
    "DeiTForImageClassificationWithTeacher": VIT,
    "Dinov2Model": VIT | {"use_swiglu_ffn": True},
    "Dinov2WithRegistersModel": VIT,
    "CLIPModel": TOWERS,
    "CLIPVisionModelWithProjection": VIT,
    "SiglipModel": TOWERS,
    "SiglipVisionModel": VIT,
    "SwinModel": SWIN | {"image_size": 32},
    "ConvNextForImageClassification": CONVOLUTIONS | {"num_stages": 3},
    "ResNetModel": CONVOLUTIONS | {"embedding_size": 8},
}


def checkpoint(folder, name, **options):
    kind = getattr(hf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**CHECKPOINTS[name])).eval()
    for parameter in model.parameters():  # tokens and positions start as zeros
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder / "checkpoint", **options)
    return model, ModelConfig("huggingface", str(folder / "checkpoint"))


def body(model):
    return getattr(model, "vision_model", model.base_model)


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_each_family_loads_at_another_size_and_goes_back(tmp_path, name):
    original, config = checkpoint(tmp_path, name)
    built = build(tmp_path, config, 48)
    save_start(tmp_path / "start", built, CLASSES)
    backbone = load_start(tmp_path / "start", config)
    images = torch.randn(2, 3, 48, 48)
    flag = (
        {"interpolate_pos_encoding": True} if name.startswith(("ViT", "DeiT", "CL", "Sig")) else {}
    )
    torch.testing.assert_close(
        body(backbone.module)(images).last_hidden_state,
        body(original)(images, **flag).last_hidden_state,
    )
    stages = backbone.layout.stages
    assert len(stages) == 5
    assert all("classifier" in name for name in stages[-1].parameters)
    assert len(backbone.output_layers) == 1 + ("Teacher" in name)

    folder = write(tmp_path / "model", backbone)
    plain = hf.AutoModelForImageClassification.from_pretrained(folder)
    assert list(plain.config.id2label.values()) == CLASSES
    torch.testing.assert_close(plain(images).logits, built.module(images))
    torch.testing.assert_close(load_model(folder)(images), built.module(images))


def test_the_head_is_new_even_with_as_many_classes(tmp_path):
    original, config = checkpoint(tmp_path, "ViTForImageClassification", max_shard_size="8KB")
    ours, stored = build(tmp_path, config).module.state_dict(), original.state_dict()
    new = [name for name in stored if not stored[name].equal(ours[name])]
    assert new == ["classifier.weight", "classifier.bias"]


def test_a_script_s_checkpoint_and_our_own_folder_load(tmp_path):
    original, config = checkpoint(tmp_path, "ViTForImageClassification")
    stored = {f"model.{name}": tensor * 2 for name, tensor in original.state_dict().items()}
    torch.save({"state_dict": stored}, path := tmp_path / "last.ckpt")
    first = build(tmp_path, replace(config, weights=str(path)), (32, 48))
    assert first.module.vit.layernorm.weight.equal(stored["model.vit.layernorm.weight"])

    config = ModelConfig("huggingface", str(write(tmp_path / "model", first)))
    second = build(tmp_path, config, None, CLASSES[::-1])
    assert (second.preprocessing, second.warnings) == (first.preprocessing, [])
    torch.testing.assert_close(second.probe.logits, first.probe.logits.flip(1))


def test_layers_that_are_left_over_are_an_error(tmp_path):
    _, config = checkpoint(tmp_path, "ViTModel")
    config = replace(config, args={"num_hidden_layers": 2})
    assert "layers.2" in build(tmp_path, config).warnings[-1]
    with pytest.raises(UserError, match=r"no place for these weights:\n  .*layers\.2"):
        build(tmp_path, replace(config, weights=config.name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("CLIPImageProcessor", {"size": 40, "crop_size": 32}),
        ("DeiTImageProcessor", {"size": 40, "crop_size": 32, "do_normalize": False}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("EfficientNetImageProcessor", {"size": {"height": 32, "width": 32}, "resample": 2}),
    ],
)
def test_preprocessing_follows_the_image_processor(tmp_path, name, options):
    _, config = checkpoint(tmp_path, "ViTModel")
    assert "preprocessor_config.json" in build(tmp_path, config).warnings[0]
    (processor := getattr(hf, name)(**options)).save_pretrained(config.name)
    backbone = build(tmp_path, config, None)
    assert not backbone.warnings
    assert_same_pixels(write(tmp_path / "model", backbone), processor)


@pytest.mark.parametrize(
    ("mode", "size"), [("center", 32), ("squash", 32), ("border", 32), ("squash", (32, 48))]
)
def test_plain_transformers_prepares_images_as_the_run_did(tmp_path, mode, size):
    backbone = build(tmp_path, checkpoint(tmp_path, "ViTModel")[1], size)
    fit = replace(backbone.preprocessing, crop_mode=mode, crop_pct=0.8 if mode == "center" else 1)
    folder = write(tmp_path / "model", backbone, preprocessing=fit)
    assert_same_pixels(folder, hf.AutoImageProcessor.from_pretrained(folder))


def test_a_checkpoint_that_expects_bgr_gives_the_same_features_from_rgb(tmp_path):
    _, config = checkpoint(tmp_path, "ViTModel")
    processor = hf.MobileViTImageProcessor(size=40, crop_size=32)
    processor.save_pretrained(config.name)
    backbone = build(tmp_path, config, None)
    assert "BGR" in backbone.warnings[0]
    folder = write(tmp_path / "model", backbone)
    again = build(tmp_path / "again", replace(config, weights=str(folder)), None)
    image = Image.new("RGB", (40, 40), (250, 100, 10))
    theirs = hf.ViTModel.from_pretrained(config.name)(**processor(image, return_tensors="pt"))
    for ours in (backbone, again):
        features = ours.module.eval().vit(load_model(folder).preprocess(image)[None])
        torch.testing.assert_close(features[0], theirs[0], atol=1e-4, rtol=0)


def assert_same_pixels(folder, processor):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 6, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((160, 80), Image.Resampling.BICUBIC)
    theirs = processor(image, return_tensors="pt").pixel_values[0]
    assert (load_model(folder).preprocess(image) - theirs).abs().mean() < 0.02


def test_code_beside_a_checkpoint_never_runs(tmp_path):
    _, config = checkpoint(tmp_path, "ViTModel")
    folder, mark = tmp_path / "checkpoint", tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    stored = json.loads((folder / "config.json").read_text())
    stored["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Net"}
    (folder / "config.json").write_text(json.dumps(stored))
    assert "auto_map" not in build(tmp_path, config).architecture.args
    (folder / "config.json").write_text(json.dumps(stored | {"model_type": "own"}))
    with pytest.raises(UserError, match="remote code is never run"):
        build(tmp_path, config)
    assert not mark.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("ViTModel", "DeiTForImageClassificationWithTeacher", "Dinov2Model", "CLIPModel"),
        *("SiglipModel", "SwinModel", "ConvNextForImageClassification", "ResNetModel"),
    ],
)
def test_each_family_trains_cached_and_sharded_as_it_does_plainly(runs, two_ranks, name):
    config = checkpoint(runs.folder, name)[1]
    settings = (
        *("model=huggingface", f"model.name={config.name}", "model._target_=null", "optim=sgd"),
        *("data.image_size=32", "train.update_batchnorm=new", "cache.views=1"),
        "thaw.phases=[{thaw:[head],steps:2},{thaw:[top:30%],steps:2},{thaw:[all],steps:2}]",
        *(["+model.args.drop_path_rate=0.0"] if "Swin" in name else []),
    )
    runs_by_engine = [
        runs.train(engine, *settings, f"engine={engine}", "cache.trunk=true", on=two_ranks)
        for engine in ("ddp", "fsdp1", "fsdp2")
    ]
    for run in runs_by_engine:
        assert [event["passed"] for event in run.events("audit")] == [True] * 3
        assert_same_weights(run.best_weights(), runs_by_engine[0].best_weights(), 1e-5)
