"""`zero-shot`, and what takes its model: updates, `suggest` and a student without labels."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from support.commands import command
from support.image_text import image_text_model
from support.runs import assert_same_weights

from finetune_app import embed, evaluate, load_model, predict, zero_shot
from finetune_app.core.errors import UserError
from finetune_app.extras.zero_shot.towers import Towers
from finetune_app.tasks.registry import new_task

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}


def photos(root, count, names=COLOURS, seed=0):
    for name in names:
        random = np.random.default_rng([seed, *COLOURS[name]])
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = (COLOURS[name] + random.normal(0, 30, (6, 6, 3))).clip(0, 255)
            image = Image.fromarray(pixels.astype(np.uint8)).resize((32, 32))
            image.save(root / name / f"{seed}-{number}.png")
    return root


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return image_text_model(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def named(siglip, tmp_path_factory):
    """A model whose names work: each text is embedded as a photo of its colour is."""
    folder = tmp_path_factory.mktemp("named")
    plain = load_model(zero_shot(COLOURS.keys(), folder / "plain", str(siglip)))
    photos(folder / "examples", 4, seed=9)
    means = torch.tensor(np.stack([embed(plain, folder / "examples" / c).mean(0) for c in COLOURS]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Towers, "text_embeddings", lambda *_: means)
        return zero_shot(COLOURS.keys(), folder / "names", str(siglip))


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_the_logits_are_those_of_transformers_but_for_each_images_length(tmp_path, family):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    source = image_text_model(tmp_path / "source", family)
    (tmp_path / "about.txt").write_text("\ufeffblue : blue sky\r\n\r\n", "utf-8")
    words = "--descriptions", tmp_path / "about.txt", "--model", source
    command("zero-shot", *COLOURS, "--output", tmp_path / "names", *words)
    files = sorted(photos(tmp_path / "photos", 2).glob("*/*"))
    answers = predict(load_model(tmp_path / "names"), files, probabilities=True)
    ours = np.log([[answer["probabilities"][name] for name in COLOURS] for answer in answers])

    model = AutoModel.from_pretrained(source)
    pixels = AutoImageProcessor.from_pretrained(source)([Image.open(file) for file in files])
    cosines = 0
    for template in ("{}", "a photo of {}.", "this is a photo of a {}."):
        texts = [template.format(text) for text in ("red", "green", "blue sky")]
        ids = AutoTokenizer.from_pretrained(source)(texts, padding="max_length", max_length=12)
        with torch.no_grad():
            output = model(
                torch.tensor(ids["input_ids"]), torch.tensor(np.stack(pixels.pixel_values))
            )
        cosines = cosines + output.text_embeds
    theirs = (output.image_embeds @ torch.nn.functional.normalize(cosines).T).numpy()

    def directions(logits):
        centred = logits - logits.mean(1, keepdims=True)
        return centred / np.linalg.norm(centred, axis=1, keepdims=True)

    np.testing.assert_allclose(directions(ours), directions(theirs), atol=5e-3)
    card = (tmp_path / "names/model/README.md").read_text()
    assert "has no scores" in card
    assert str(tmp_path) not in card


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["red"], "two classes"), (["red", "Red"], "more than once"), (["red", ""], "cannot name")],
)
def test_bad_names_are_refused_before_a_model_is_loaded(tmp_path, names, cause):
    said = command("zero-shot", *names, "--output", tmp_path, "--model", "absent", status=1).err
    assert cause in said


def test_a_model_is_never_replaced(named):
    with pytest.raises(UserError, match="holds a run or a model"):
        zero_shot(["a", "b"], named.parent)


def test_it_is_scored_and_exported_as_any_model(named, tmp_path):
    pytest.importorskip("onnxruntime")
    root = photos(tmp_path / "photos", 4)
    assert evaluate(load_model(named), root)["accuracy"] == 1
    said = command(
        "export", named, "--end-to-end", "--check", root, "--output", tmp_path / "m.onnx"
    )
    assert "the same answer for 100.0%" in said.out


def simulated(seed, labels, names_noise, classes=8, width=64):
    random = np.random.default_rng(seed)
    centres = random.normal(size=(classes, width))

    def draw(count):
        targets = np.repeat(np.arange(classes), count)
        rows = centres[targets] + 2.5 * random.normal(size=(len(targets), width))
        return torch.tensor(rows).float(), targets

    names = centres + names_noise * random.normal(size=centres.shape)
    return draw(labels), draw(50), torch.tensor(names).float()


@pytest.mark.parametrize("labels", [1, 2, 4])
@pytest.mark.parametrize("names_noise", [0.7, 1000])
def test_names_and_labels_do_about_as_well_as_the_better_alone(labels, names_noise):
    task = new_task("single_label", list("abcdefgh"))
    scores = []
    for seed in range(10):
        (rows, targets), (new_rows, truth), names = simulated(seed, labels, names_noise)
        weight, bias, _ = task.fit_head(rows, targets, names=names)
        of_labels = Ridge(100).fit(rows.numpy(), np.eye(8)[targets]).predict(new_rows.numpy())
        logits = [new_rows @ weight.T + bias, new_rows @ names.T, of_labels]
        scores.append([np.mean(np.asarray(each).argmax(1) == truth) for each in logits])
    both, *alone = np.mean(scores, 0)
    assert both > max(alone) - 0.05


def test_a_class_without_labels_is_still_found_by_its_name():
    task = new_task("single_label", list("abcdefgh"))
    recalls = []
    for seed in range(10):
        (rows, targets), (new_rows, truth), names = simulated(seed, 2, 0.3)
        weight, bias, _ = task.fit_head(rows[targets < 6], targets[targets < 6], names=names)
        is_right = (new_rows @ weight.T + bias).argmax(1).numpy() == truth
        recalls.append([is_right[truth < 6].mean(), is_right[truth >= 6].mean()])
    assert np.mean(recalls, 0).min() > 0.6


@pytest.mark.parametrize(
    ("count", "labelled"), [(1, COLOURS), (2, COLOURS), (3, ["red", "blue"]), (12, COLOURS)]
)
def test_an_update_learns_from_few_labels_and_keeps_every_class(
    named, train, tmp_path, count, labelled
):
    root = photos(tmp_path / "few", count, labelled)
    words = "+experiment=update", f"model.weights={named}", f"data.root={root}", "run.max_steps=4"
    run = train("v1", *words)
    assert run.summary["status"] == "finished"
    assert (run.summary["validation"] is None) == (count == 1)
    assert (run.summary["steps"] > 1) == (count == 12)
    assert ("has no scores" in (run.path / "model/README.md").read_text()) == (count == 1)
    assert evaluate(load_model(run.path), photos(tmp_path / "new", 5, seed=1))["accuracy"] == 1


@pytest.mark.parametrize("keeps_images", [True, False])
def test_a_second_round_has_the_names_and_the_first_labels(named, train, tmp_path, keeps_images):
    first = photos(tmp_path / "first", 1, ["red", "blue"])
    run = train("v1", "+experiment=update", f"model.weights={named}", f"data.root={first}")
    if not keeps_images:
        shutil.rmtree(first)
    second = photos(tmp_path / "second", 3, ["red"], seed=2)
    run = train("v2", "+experiment=update", f"model.weights={run.path}", f"data.root={second}")
    assert run.summary["update"]["has_old_images"] == keeps_images
    assert evaluate(load_model(run.path), photos(tmp_path / "new", 5, seed=1))["accuracy"] == 1


def test_suggest_covers_each_class_and_names_those_without_an_image(named, tmp_path):
    pool = photos(photos(tmp_path / "pool", 30, ["red"]), 1, ["blue"])
    said = command("suggest", named, pool, "--count", 3, "--output", tmp_path / "next.csv")
    assert "found no image for green." in said.err
    assert "+experiment=update" in said.out
    with (tmp_path / "next.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["label"], row["guess"]) for row in rows] == [
        ("", "red"),
        ("", "blue"),
        ("", "red"),
    ]


def test_a_student_learns_with_no_label_and_resumes(named, train, tmp_path):
    pool = photos(tmp_path / "pool", 20)
    (pool / "broken.png").write_text("no image")
    words = (
        *("+experiment=distill", f"distill.teacher={named}", f"distill.unlabelled={pool}"),
        *("model.name=test_resnet", "model.pretrained=false", "data.image_size=32"),
        "thaw.phases=[{thaw:[head],solve:true,steps:1},{thaw:[all],steps:3}]",
    )
    whole = train("whole", *words)
    assert evaluate(load_model(whole.path), photos(tmp_path / "new", 5, seed=1))["accuracy"] == 1
    assert "agreement with the teacher" in (whole.path / "model/README.md").read_text()
    train("cut", *words, "run.max_steps=2")
    assert_same_weights(train("cut", *words).final_weights(), whole.final_weights())
    assert train("whole", *words).summary == whole.summary


def test_two_ranks_fit_the_head_of_one_with_no_image_held_out(named, train, tmp_path, two_ranks):
    root = photos(tmp_path / "few", 1)
    words = "+experiment=update", f"model.weights={named}", f"data.root={root}"
    sharded = train("two", *words, "engine=fsdp2", on=two_ranks)
    assert_same_weights(sharded.best_weights(), train("one", *words).best_weights(), 0.01)
