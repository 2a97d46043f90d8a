"""Prediction on a GPU or its stand-in, and with a transformers model."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.commands import command
from support.devices import GPU, STAND_IN, DeviceRanks, why_missing

from finetune_app import embed, load_model, predict

pytestmark = pytest.mark.slow


def _probabilities(model, paths):
    answers = predict(model, paths, probabilities=True, batch_size=5)
    return np.array([list(answer["probabilities"].values()) for answer in answers])


def _on_device(world, folder, paths):
    model, types = load_model(folder).to(world.device), set()
    model.fc.register_forward_hook(lambda _layer, _inputs, logits: types.add(logits.dtype))
    cudnn, tf32 = torch.backends.cudnn, set()
    cudnn.allow_tf32 = True
    model.fc.register_forward_hook(lambda *_: tf32.add(cudnn.allow_tf32))
    results = _probabilities(model, paths), embed(model, paths), types
    assert (tf32, cudnn.allow_tf32) == ({True}, True)
    return results


@pytest.mark.parametrize("kind", [STAND_IN, GPU])
def test_a_gpu_predicts_in_16_bits_nearly_what_the_cpu_does(runs, kind, tmp_path_factory):
    if reason := why_missing(kind):
        pytest.skip(reason)
    run, paths = runs.train("run"), sorted(runs.photos.glob("val/*/*"))
    devices = DeviceRanks(kind, tmp_path_factory.mktemp("devices"))
    try:
        [(probabilities, features, types)] = devices.one.call(_on_device, run.path, paths)
    finally:
        devices.stop()
    assert types in ({torch.bfloat16}, {torch.float16})
    model = load_model(run.path)
    np.testing.assert_allclose(probabilities, _probabilities(model, paths), atol=0.05)
    np.testing.assert_allclose(features, embed(model, paths), atol=0.05)


def test_a_transformers_model_embeds_and_exports(runs, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    model = "model=huggingface", f"model.name={tmp_path / 'vit'}", "model._target_=null"
    run = runs.train("run", *model, "thaw.phases=[{thaw:[all],steps:8}]")
    model, paths = load_model(run.path), sorted(runs.photos.glob("val/*/*"))
    inputs = torch.stack([model.preprocess(path) for path in paths])
    plain = transformers.AutoModelForImageClassification.from_pretrained(run.path / "model")
    class_tokens = plain.vit(inputs).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(embed(model, paths), class_tokens, atol=1e-4)

    command("export", run.path, "--output", tmp_path / "m.onnx")
    [logits] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"images": inputs.numpy()}
    )
    found = torch.tensor(logits).softmax(1)
    np.testing.assert_allclose(found, _probabilities(model, paths), atol=1e-4)
