"""export --end-to-end and --int8, against `predict` and the decoder."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support.commands import command
from support.photos import TINTS, make_photos, picture
from support.runs import Runs
from torch import nn

from finetune_app import load_model, predict
from finetune_app.data.images.decode import decode
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.inference.export import take_raw_pixels

HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"


class Spiky(nn.Module):
    """After layer `spike`, one unused channel is so large that int8 loses all the others."""

    def __init__(self, num_classes, spike=None):
        super().__init__()
        self.convs = nn.Sequential(*(nn.Conv2d(4 if n else 3, 4, 1) for n in range(4)))
        self.fc = nn.Linear(3, num_classes)
        with torch.no_grad():
            for number, conv in enumerate(self.convs):
                conv.weight.zero_()[:3, :3, 0, 0] = torch.eye(3) * (1 + number / 10)
                conv.bias.zero_()[3] = 1e4 * (number == spike)

    def forward(self, x):
        return self.fc(self.convs(x)[:, :3].mean((2, 3)))


def _train(runs, *words):
    return runs.train("run", HEAD, "model._target_=test_shipping.Spiky", *words)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("unseen"), dict.fromkeys(TINTS, 40), seed=4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, photos):
    return _train(Runs(tmp_path_factory.mktemp("shipped"), photos))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [(32, 0.875), ((24, 40), 1.0), (33, 1.15)])
def test_the_graph_fits_an_image_as_the_decoder_does(size, share, mode, interpolation):
    own = Preprocessing(size, interpolation=interpolation, crop_pct=share, crop_mode=mode)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> '
        "g (float[1, 3, ?, ?] images) => (float[1, 3, ?, ?] out) {out = Identity(images)}"
    )
    take_raw_pixels(model.graph, own)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for number, shape in enumerate([(301, 200), (97, 350), (36, 36), (50, 36), (9, 14), (1, 1)]):
        image = picture(number, size=(9, 9)).resize(shape)
        expected = own.centre_view(torch.tensor(decode(image, own))[None])
        [found] = session.run(None, {"image": np.asarray(image)})
        np.testing.assert_allclose(found, expected, atol=2.1 / 255 / min(own.std))


def test_the_end_to_end_file_answers_as_predict_does(trained, unseen, tmp_path):
    file = tmp_path / "it's.onnx"
    report = command(
        "export", trained.path, "--output", file, "--end-to-end", "--check", unseen
    ).out
    assert f"It takes {file.stat().st_size / 1e3:.1f} kB" in report
    assert re.search(r"It runs in [\d.]+ ms", report)
    assert "on 120 photos:\n  It gives the same answer for 100.0%" in report
    assert b"test_shipping.py" not in file.read_bytes()

    session, model = onnxruntime.InferenceSession(file), load_model(trained.path)
    images = [picture(n, n % 3, (20 + 30 * (n % 4), 20 + 9 * (n % 3))) for n in range(24)]
    for image, answer in zip(images, predict(model, images, probabilities=True), strict=True):
        found = session.run(["probabilities", "novelty"], {"image": np.asarray(image)})
        np.testing.assert_allclose(found[0], list(answer["probabilities"].values()), atol=0.01)
        assert found[1] == pytest.approx(answer["novelty"], abs=0.08)  # one of 13 ranks

    images[0].save(tmp_path / "photo.jpg")
    lines = "\n".join(report.splitlines()[-5:])
    printed = subprocess.check_output([sys.executable, "-c", lines], cwd=tmp_path, text=True)
    assert printed.startswith(str(model.classes))


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_other_tasks_export_end_to_end_also_without_novelty(runs, task):
    paths = sorted(runs.photos.rglob("*.png"))
    label = {"multi_label": str, "regression": lambda name: 500 + 20 * TINTS[name]}[task]
    rows = [f"{path.relative_to(runs.photos)},{label(path.parent.name)}" for path in paths]
    (labels := runs.folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    run = _train(runs, "data=csv", f"data.labels={labels}", f"task={task}")
    (run.path / "model/seen.npz").unlink()  # as in an earlier release
    check = "--check", labels, f"data.root={runs.photos}", "--split=validation"
    output = command("export", run.path, "--output", runs.folder / "m.onnx", "--end-to-end", *check)
    assert "on 13 photos" in output.out
    session = onnxruntime.InferenceSession(runs.folder / "m.onnx")
    found, novelty = session.run(None, {"image": np.asarray(Image.open(paths[0]))})
    [answer] = predict(load_model(run.path), paths[0], probabilities=task != "regression")
    expected = answer[session.get_outputs()[0].name]
    np.testing.assert_allclose(found, list(expected.values()), atol=0.01, rtol=1e-3)
    assert np.isnan(novelty)


def _int8_layers(file):
    """Whether each convolution's weights are quantised."""
    graph = onnx.load(file).graph
    floats = {tensor.name for tensor in graph.initializer}
    return [node.input[1] not in floats for node in graph.node if node.op_type == "Conv"]


def test_int8_keeps_in_float_what_cannot_take_it(runs, unseen):
    run, file = _train(runs, "+model.spike=0"), runs.folder / "m.onnx"
    asked = "export", run.path, "--output", file, "--int8", "--end-to-end", "--check", unseen
    output = command(*asked)
    assert _int8_layers(file) == [False, False, True, True]
    assert re.search("With 2 of 4 layers in int8, .* This one is kept", output.out)
    assert "120 photos are too few" in output.err
    session, paths = onnxruntime.InferenceSession(file), sorted(unseen.rglob("*.png"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    found = (session.run(None, {"image": np.asarray(Image.open(path))})[0] for path in paths)
    right = [classes[row.argmax()] == p.parent.name for row, p in zip(found, paths, strict=True)]
    scores = json.loads(command("evaluate", run.path, unseen).out)
    assert np.mean(right) >= scores["accuracy"] - 0.01 > 0.6
    assert f"is {np.mean(right):.1%}, and that of predict {scores['accuracy']:.1%}" in output.out


def test_an_int8_file_that_loses_too_much_is_not_written(trained, runs, unseen):
    asked = "--output", runs.folder / "out/m.onnx", "--int8", "--check", unseen
    command("export", trained.path, *asked)
    assert _int8_layers(asked[1]) == [True] * 4
    earlier = asked[1].read_bytes()
    error = command("export", _train(runs, "+model.spike=3").path, *asked, status=1).err
    assert "loses more than a point" in error
    assert "With 1 of 4 layers" in error
    assert [path.read_bytes() for path in asked[1].parent.iterdir()] == [earlier]


def test_int8_needs_photos_that_the_model_has_not_learned(trained, photos, tmp_path):
    asked = "export", trained.path, "--output", tmp_path / "m.onnx", "--int8"
    assert "need --check" in command(*asked, status=1).err
    assert "trained on all" in command(*asked, "--check", photos / "train", status=1).err
    assert not list(tmp_path.iterdir())


class Strict(Spiky):
    """Three features, which the head has never seen above 0, rise where `layer` is rounded."""

    def __init__(self, num_classes, layer):
        super().__init__(num_classes)
        self.layer = layer
        self.fc = nn.Linear(6, num_classes)

    def forward(self, x):
        for number, conv in enumerate(self.convs):
            exact = x[:, :3] * (1 + number / 10)
            x = conv(x)
            if number == self.layer:
                rounding = ((x[:, :3] - exact).abs() - 1e-4).relu() * 1000
        return self.fc(torch.cat([x[:, :3], rounding], 1).mean((2, 3)))


def _export_strict(runs, unseen, layer):
    run = _train(runs, "model._target_=test_shipping.Strict", f"+model.layer={layer}")
    asked = "--output", runs.folder / "m.onnx", "--int8", "--end-to-end", "--check", unseen
    return run, runs.folder / "m.onnx", command("export", run.path, *asked)


def test_int8_keeps_layers_in_float_until_novelty_is_right(runs, unseen):
    run, file, _ = _export_strict(runs, unseen, layer=0)
    assert _int8_layers(file) == [False, False, True, True]
    session, paths = onnxruntime.InferenceSession(file), sorted(unseen.rglob("*.png"))
    feeds = ({"image": np.asarray(Image.open(path))} for path in paths)
    novelty = np.array([session.run(["novelty"], feed)[0] for feed in feeds])
    expected = np.array([answer["novelty"] for answer in predict(load_model(run.path), paths)])
    assert np.abs(novelty - expected).mean() <= 0.05
    assert np.mean((novelty > 0.95) != (expected > 0.95)) <= 0.02


def test_int8_leaves_out_a_novelty_that_it_would_ruin(runs, unseen):
    _, file, output = _export_strict(runs, unseen, layer=3)
    assert "no `novelty` output" in output.err
    assert "[probabilities] = session.run" in output.out
    session = onnxruntime.InferenceSession(file)
    assert [value.name for value in session.get_outputs()] == ["probabilities"]
    assert _int8_layers(file) == [True] * 4


def test_the_lines_for_a_model_of_16_bit_images_name_their_range(runs):
    random = np.random.default_rng(0)
    for number in range(20):
        path = runs.folder / "deep" / str(number % 2) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        levels = random.integers(1000, 2000, (16, 16), np.uint16) + 1000 * (number % 2)
        Image.fromarray(levels).save(path)
    run = _train(runs, f"data.root={runs.folder / 'deep'}", "data.value_range=[0,4000]")
    file = runs.folder / "m.onnx"
    usage = command("export", run.path, "--output", file, "--end-to-end").out.split("\n\n")[-1]
    assert "convert" not in usage
    subprocess.run([sys.executable, "-c", usage], check=True)

    black, white = json.loads(re.search(r"value_range=(.*)", usage)[1])
    grey = ((levels - black) / (white - black) * 255).round().astype(np.uint8)
    [found, _] = onnxruntime.InferenceSession(file).run(None, {"image": np.dstack([grey] * 3)})
    [expected] = predict(load_model(run.path), [path])
    assert found.max() == pytest.approx(expected["confidence"], abs=0.01)
    assert str(found.argmax()) == expected["label"]
