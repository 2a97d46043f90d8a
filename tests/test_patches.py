"""A head on every position finds, counts and places small things, in tiles where it must."""

import csv
import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from support.backbones import build, write
from support.commands import command
from support.runs import Runs, assert_same_weights, do_nothing, prepared
from torch import nn

import finetune_app
from finetune_app.core.config import Config, ModelConfig
from finetune_app.core.config.schema import TaskConfig
from finetune_app.core.errors import TrainingError, UserError
from finetune_app.extras.review.pictures import spot_picture
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner
from finetune_app.models.heads.head import stitched, tile_side
from finetune_app.models.heads.patches import Bag, counted
from finetune_app.tasks.registry import create_task

NET = "model._target_=test_patches.local_net"
FITTED = "thaw.phases=[{thaw:[head],steps:1,solve:true}]"


def local_net(num_classes):
    """The first three stages see 15 px around a position."""
    widths = 3, 8, 8, 12, 12
    stages = (
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.Tanh())
        for before, after in pairwise(widths)
    )
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, num_classes))


def dotted(path, size, places, seed=0):
    random = np.random.default_rng(seed)
    pixels = random.integers(70, 140, (*size[::-1], 3), np.uint8)
    pixels += random.integers(0, 40, 3, np.uint8)  # a tint, so that the mean gives nothing away
    for x, y in places:
        pixels[y - 2 : y + 3, x - 2 : x + 3] = 255, 0, 0
    Image.fromarray(pixels).save(path)
    return path


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    """Images of 128 by 96 px with up to three dots, and both whether and how many."""
    folder, random = tmp_path_factory.mktemp("dots"), np.random.default_rng(0)
    rows = [("file", "state", "dots")]
    for number in range(60):
        count = number % 2 * (1 + number % 3)
        places = [
            (8 + 40 * at + random.integers(28), random.integers(8, 88)) for at in range(count)
        ]
        dotted(folder / f"{number}.png", (128, 96), places, number)
        rows.append((f"{number}.png", "flawed" if count else "good", count))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "data=csv", f"data.root={folder}", f"data.labels={folder / 'labels.csv'}", NET


@pytest.fixture(scope="module")
def trained(tmp_path_factory, photos, dots):
    return Runs(tmp_path_factory.mktemp("runs"), photos).train(
        "dots",
        *(
            *dots,
            FITTED,
            "model.head_type=patches",
            "model.tile_size=80",
            "data.image_size=[96,128]",
        ),
        *("task=multi_output", "data.label_column=[state,dots]", "+data.column_kinds.dots=number"),
        "train.refit=true",
        report=True,
    )


@pytest.mark.parametrize("size", [(64, 200), (136, 72), (208, 208)])
def test_tiles_give_the_map_of_the_whole_image(size):
    net, images = local_net(2)[:3], torch.randn(2, 3, *size)
    height, width = tile = [tile_side(side, 128, 16) for side in size]
    found = stitched(lambda y, x: net(images[..., y : y + height, x : x + width]), size, tile)
    assert max(tile) <= 128
    torch.testing.assert_close(found, net(images))


def test_tokens_keep_their_places(tmp_path):
    args = {"depth": 4, "embed_dim": 12, "patch_size": 8}
    config = ModelConfig(
        name="vit_tiny_patch16_224", pretrained=False, args=args, head_type="patches", tile_size=32
    )
    module, images = build(tmp_path, config, (24, 80)).module, torch.randn(1, 3, 24, 80)
    changed, maps = images.clone(), []
    changed[..., 8:16, 56:64] *= -1
    module.new_head.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0][0]))
    module(images), module(changed)
    assert divmod(int((maps[0] - maps[1]).norm(dim=0).argmax()), 10) == (1, 7)


def test_a_thinned_bag_keeps_the_most_telling_and_stands_for_all():
    values = torch.rand(4000, generator=(random := torch.Generator().manual_seed(0)))
    bag = Bag(values, torch.ones(4000)).thinned(values, 600, random)
    assert bag.rows[:300].equal(values.sort(descending=True).values[:300])
    assert float(bag.rows @ bag.weights) == pytest.approx(float(values.sum()), rel=0.08)


def test_dots_are_found_counted_and_placed(trained, tmp_path):
    places = [(20, 70), (100, 15)]
    images = [dotted(tmp_path / f"{n}.png", (128, 96), places[:n], 99) for n in range(3)]
    found = finetune_app.predict(
        finetune_app.load_model(trained.path, trust_code=True), images, spots=9
    )
    assert [row["outputs"]["state"]["label"] for row in found] == ["good", "flawed", "flawed"]
    counts = [row["outputs"]["dots"]["value"] for row in found]
    assert counts == pytest.approx([0, 1, 2], abs=0.45)
    for label in ("state=flawed", "dots"):
        spots = sorted([(s["x"], s["y"]) for s in found[2]["spots"] if s["label"] == label][:2])
        assert max(map(math.dist, spots, places)) < 8


def test_a_larger_area_is_seen_at_the_scale_of_training(trained, tmp_path, capsys):
    model = finetune_app.load_model(trained.path, trust_code=True)
    places = [(30, 40), (250, 200), (480, 20), (400, 330), (90, 300)]
    large = dotted(tmp_path / "large.png", (500, 350), places)
    [found] = finetune_app.predict(model, [large], spots=40, full_resolution=True)
    assert found["outputs"]["state"]["label"] == "flawed"
    spots = sorted([(s["x"], s["y"]) for s in found["spots"] if s["label"] == "dots"][:5])
    assert max(map(math.dist, spots, sorted(places))) < 8
    assert found["outputs"]["dots"]["value"] > 4
    assert not capsys.readouterr().err
    finetune_app.predict(model, [large])
    assert "--full-resolution" in capsys.readouterr().err

    usual, tiny = (dotted(tmp_path / f"{s[0]}.png", s, [(20, 20)]) for s in [(128, 96), (40, 30)])
    fitted, whole = (finetune_app.predict(model, [usual], full_resolution=f)[0] for f in (0, 1))
    for column, key in (("state", "confidence"), ("dots", "value")):
        assert whole["outputs"][column][key] == pytest.approx(fitted["outputs"][column][key], 1e-4)
    [found] = finetune_app.predict(model, [tiny], spots=99, full_resolution=True)
    assert all(spot["x"] < 40 and spot["y"] < 30 for spot in found["spots"])


def test_the_commands_and_the_report_show_the_spots(trained, tmp_path):
    image, model = dotted(tmp_path / "a.png", (128, 96), [(90, 30)]), trained.path / "model"
    [row] = csv.DictReader(
        command("predict", model, image, "--trust-code", "--spots=2").out.splitlines()
    )
    assert len(json.loads(row["spots"])) == 2
    listing = command("explain", model, image, "--trust-code", "--output", tmp_path / "heat")
    for row in csv.DictReader(listing.out.splitlines()):
        assert math.dist((int(row["peak_x"]), int(row["peak_y"])), (90, 30)) < 8
        picture = np.asarray(Image.open(row["heat_map"])).astype(int)
        redness = picture[..., 0] - picture[..., 2]
        assert redness[30, 90] > 50 > redness[80, 20]
        assert picture.shape == (96 + 32, 128, 3)
        assert redness[96:, :32].max() > 200  # the dot itself, enlarged
    review = json.loads((trained.path / "review.json").read_text())
    assert not any("failed" in note for note in review["notes"])
    assert review["spots"][0]["picture"] in (page := (trained.path / "report.html").read_text())
    assert "1 step and" in page
    assert "Curves" not in page


def test_the_crops_of_a_coarse_map_stay_inside_the_image(trained):
    predictor, white = Predictor.on_cpu(trained.path, True), Image.new("RGB", (400, 100), "white")
    picture, *_ = spot_picture(Scanner(predictor).scan(white), white, slice(None), 400)
    assert np.asarray(picture)[130:, :100].min() == 255  # the first crop, below its caption


def test_the_onnx_file_agrees_with_predict(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    image, file = dotted(tmp_path / "a.png", (128, 96), [(90, 30)]), tmp_path / "model.onnx"
    command("export", trained.path, "--trust-code", "--end-to-end", "--output", file)
    values, _ = onnxruntime.InferenceSession(file).run(
        None, {"image": np.asarray(Image.open(image))}
    )
    [found] = finetune_app.predict(finetune_app.load_model(trained.path, trust_code=True), [image])
    assert values[:2].max() == pytest.approx(found["outputs"]["state"]["confidence"], abs=1e-4)
    assert values[2] == pytest.approx(found["outputs"]["dots"]["value"], abs=1e-3)


def test_another_head_has_no_spots(runs):
    model = finetune_app.load_model(runs.train("run", "run.max_steps=1").path, trust_code=True)
    with pytest.raises(UserError, match=r"model\.head_type=patches"):
        finetune_app.predict(model, [Image.new("RGB", (16, 16))], spots=1)


def test_tiles_thaw_alike_on_every_engine_and_after_a_resume(runs, two_ranks, dots):
    common = (
        *(*dots, "data.label_column=state", "model.head_type=patches", "model.tile_size=48"),
        *("data.image_size=[48,64]", "thaw.phases=[{thaw:[head],steps:2},{thaw:[all],steps:3}]"),
        *("optim=sgd", "augment.views=1"),
    )
    plain = runs.train("plain", *common)
    assert not plain.final_weights()["0.0.weight"].equal(
        runs.train("ddp", *common, "run.max_steps=2").final_weights()["0.0.weight"]
    )
    for engine in ("ddp", "fsdp1", "fsdp2"):
        run = runs.train(engine, *common, f"engine={engine}", "run.max_steps=null", on=two_ranks)
        assert_same_weights(run.final_weights(), plain.final_weights(), 1e-5)


def test_the_search_finds_that_detail_matters_and_keeps_the_shape(runs, dots):
    words = "data.label_column=state", "data.image_size=null", "search.image_sizes=[8]"
    run = runs.train("run", *dots, *words, FITTED)
    stored = json.loads((run.path / "model" / "config.json").read_text())
    assert stored["head"]["kind"] == "patches"
    assert stored["preprocessing"]["input_size"] == [3, 96, 128]
    assert run.summary["validation"]["accuracy"] == 1
    assert "min_area: 1.0" in (run.path / "config.yaml").read_text()


COUNTING = FITTED, "task=regression", "data.label_column=dots", "data.image_size=[96,128]"


def test_a_count_adds_up_in_its_own_units_also_for_a_student(runs, dots, tmp_path):
    words = *dots, *COUNTING, "model.head_type=patches"
    teacher = runs.train("teacher", *words)
    student = runs.train(
        "student", *words, f"distill.teacher={teacher.path}", "distill.trust_code=true"
    )
    usual = dotted(tmp_path / "usual.png", (128, 96), [(20, 20), (90, 60)])
    large = dotted(
        tmp_path / "large.png", (256, 192), [(20 + 40 * n, 15 + 30 * n) for n in range(6)]
    )
    for run in (teacher, student):
        model = finetune_app.load_model(run.path, trust_code=True)
        fitted = finetune_app.predict(model, [usual])[0]["values"]["dots"]
        whole, more = finetune_app.predict(model, [usual, large], full_resolution=True)
        assert whole["values"]["dots"] == pytest.approx(fitted, 1e-4)
        assert more["values"]["dots"] == pytest.approx(6, abs=2)


def test_a_patch_model_that_trains_on_keeps_its_size_and_learns_a_new_count(runs, dots):
    words = FITTED, "data.label_column=state", "data.image_size=[96,128]", "model.head_type=patches"
    weights = f"model.weights={runs.train('first', *dots, *words).path}"
    sizes = "data.image_size=null", "search.image_sizes=[32,64]"
    run = runs.train("second", *dots, *COUNTING[:3], *sizes, weights)
    assert "96 x 128 px" in run.events("decision")[0]["choice"]
    assert run.summary["validation"]["r2"] > 0.7


def test_the_audit_notices_a_fitted_head_that_the_model_ignores(trained, runs, dots):
    assert [event["passed"] for event in trained.events("audit")] == [True]
    words = FITTED, "data.label_column=state", "data.image_size=[48,64]", "model.head_type=patches"
    lost = [("finetune_app.engines.engine.Engine.load", do_nothing)]
    with pytest.raises(TrainingError, match="ignores its fitted head"):
        runs.train("run", *dots, *words, patches=lost)


def test_suggest_takes_the_stored_embeddings_of_a_patch_model(trained, tmp_path):
    images = [dotted(tmp_path / f"{n}.png", (128, 96), [(20, 70)][:n], 100 + n) for n in range(4)]
    model, file, table = (trained.path, "--trust-code"), tmp_path / "e.npz", tmp_path / "next.csv"
    command("embed", *model, *images, "--output", file)
    said = command("suggest", *model, file, "--count=2", "--output", table)
    assert "variety alone" in said.err
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len({row["path"] for row in rows} & set(map(str, images))) == 2


def test_folds_that_score_a_refitted_patch_head_ship_one(runs, dots):
    words = "data.label_column=state", "data.image_size=[48,64]", "model.head_type=patches"
    phases = "thaw.phases=[{thaw:[head],steps:1,refit_head:true}]"
    run = runs.train("run", *dots, *words, phases, "data.folds=2")
    [phase] = json.loads((run.path / "folds/1/summary.json").read_text())["recipe"]
    assert phase["refit_head"]


def _trip(*_):
    raise RuntimeError("it tripped")


def test_a_failed_pass_in_the_review_leaves_the_report(runs, dots):
    words = FITTED, "data.label_column=state", "data.image_size=[48,64]", "model.head_type=patches"
    failing = [("finetune_app.training.best_model.BestModel.logits", _trip)]
    run = runs.train("run", *dots, *words, patches=failing, report=True)
    assert run.summary["status"] == "finished"
    assert "failed: it tripped" in (run.path / "report.html").read_text("utf-8")


def test_a_patch_model_given_as_model_name_is_not_cropped(runs, tmp_path):
    config = ModelConfig(name="resnet10t", pretrained=False, head_type="patches")
    folder = write(tmp_path / "model", build(tmp_path, config))
    config = runs.config(
        "run", "model._target_=null", f"model.name={folder}", "data.image_size=32", FITTED
    )
    plan, _, _ = prepared(config)
    assert plan.config.augment.min_area == 1


def test_years_and_fractions_are_no_counts():
    targets = np.array([[0, 1990, 0.5, -1], [3, 2000, 1, 2], [1, 2020, 2, 3]], np.float32)
    config = Config(task=TaskConfig("regression"))
    task = create_task(config, list("abcd"), targets)
    assert counted(task, targets).tolist() == [True, False, False, False]


def test_tiles_are_whole_patches_where_the_model_takes_any_size(tmp_path):
    from transformers import Dinov2Config

    Dinov2Config(hidden_size=12, num_hidden_layers=4, num_attention_heads=2).save_pretrained(
        tmp_path
    )
    config = ModelConfig(
        library="huggingface", name=str(tmp_path), pretrained=False, head_type="patches"
    )
    module, images = build(tmp_path, config, (28, 1022)).module.eval(), torch.randn(1, 3, 28, 1022)
    changed = images.clone()
    changed[..., -10:] = 50
    assert not module(images).equal(module(changed))
