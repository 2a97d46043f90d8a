"""A loaded model inside somebody else's program: pickles, TF32 settings and older runtimes."""

import pickle

import onnx
import pytest
import torch
from support.backbones import build, write
from support.photos import picture
from support.planted import planted_set
from support.ranks import Ranks
from test_heads import KINDS, config_of

import finetune_app

IMAGES = [picture(seed) for seed in range(3)]


def _answers(_world, pickled):
    return finetune_app.predict(pickle.loads(pickled), IMAGES, probabilities=True)


@pytest.mark.parametrize("family", ["resnet", "vit", "mobilenet", "sequence", "transformers"])
@pytest.mark.parametrize("kind", ["pooled", *KINDS])
def test_a_model_answers_alike_in_the_process_that_unpickles_it(tmp_path, two_ranks, family, kind):
    folder = write(tmp_path, build(tmp_path, config_of(family, kind, tmp_path)))
    model = finetune_app.load_model(folder, trust_code=True)
    expected = finetune_app.predict(model, IMAGES, probabilities=True)
    assert two_ranks.call(_answers, pickle.dumps(model)) == [expected] * 2


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_a_model_pickles_after_its_export_in_the_oldest_opset(runs, task, capsys):
    data = planted_set(runs.folder / "photos", task)
    tiny = "model._target_=null", "model=timm", "model.name=test_resnet", "model.pretrained=false"
    phases = "thaw.phases=[{thaw:[head],steps:1}]"
    run = runs.train("run", *data, *tiny, phases, "data.image_size=32", "model.head_type=patches")
    model = finetune_app.load_model(run.path)
    file = finetune_app.export(model, runs.folder / "model.onnx", end_to_end=True)

    exported = onnx.load(file)
    assert (exported.ir_version, [entry.version for entry in exported.opset_import]) == (8, [18])
    assert "opset 18" in capsys.readouterr().out
    copy = pickle.loads(pickle.dumps(model))
    assert finetune_app.predict(copy, IMAGES) == finetune_app.predict(model, IMAGES)


def _settings_around_predict(_world, folder, interface):
    cudnn = torch.backends.cudnn
    if interface == "new":
        cudnn.conv.fp32_precision = "ieee"
    else:
        cudnn.allow_tf32 = interface == "old, on"

    def settings(*_):
        seen.append((cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision))

    seen = []
    settings()
    model = finetune_app.load_model(folder)
    with model.register_forward_hook(settings):
        finetune_app.predict(model, IMAGES)
        finetune_app.explain(model, IMAGES[0])
    settings()
    return seen


@pytest.mark.slow
def test_tf32_stays_as_the_caller_has_set_it(runs):
    run = runs.train("run", "run.max_steps=1")
    rank = Ranks(1, runs.folder)
    for interface in ("old, off", "old, on", "new"):
        [seen] = rank.call(_settings_around_predict, run.path, interface)
        assert len(seen) > 2
        assert len(set(seen)) == 1
    rank.stop()
