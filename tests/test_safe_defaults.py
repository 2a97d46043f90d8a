"""With no key set, no score is flattered, no file is lost and nothing leaks."""

import csv
import io
import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw
from scipy import stats
from support.commands import command
from support.datasets import SMALL, load, load_folder, names_in
from support.photos import make_photos, picture

from finetune_app import evaluate, load_model
from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import decode
from finetune_app.tasks.calibration import threshold_rows
from finetune_app.training.sharded_io import _IndexUnpickler

QUICK = "thaw.phases=[{thaw:[head],steps:2}]"


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 255, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((128, 96), Image.Resampling.BICUBIC)


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def test_pictures_saved_again_or_resized_stay_on_one_side(tmp_path):
    for number in range(40):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(number).save(folder / f"{number}_plain.png")
        scene(number).save(folder / f"{number}_again.jpg", quality=75)
        scene(number).resize((80, 60)).save(folder / f"{number}_small.jpg")
    dataset = load_folder(tmp_path / "photos")
    train, held = ({n.split("_")[0] for n in names_in(dataset, s)} for s in ("train", "validation"))
    assert (len(train), len(held), train & held) == (32, 8, set())


def test_look_alike_things_that_differ_in_one_place_are_not_copies(tmp_path):
    for number in range(20):
        (folder := tmp_path / "boards" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        board, x = scene(0), 6 * number
        ImageDraw.Draw(board).rectangle((x, 40, x + 5, 50), "white", "black")
        board.save(folder / f"{number}.png")
    assert len(set(load_folder(tmp_path / "boards").families)) == 20


def test_a_label_file_keeps_the_split_of_its_folders(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        make_photos(tmp_path / split, {"red": 3, "blue": 3}, seed)
    rows = [(p.relative_to(tmp_path), p.parent.name) for p in tmp_path.rglob("*.png")]
    labels = write_table(tmp_path / "labels.csv", [("file", "label"), *rows])
    dataset = load(tmp_path, source="csv", labels=str(labels))
    folders = [{name.split("/")[0] for name in names_in(dataset, s)} for s in dataset.splits]
    assert folders == [{"train"}, {"val"}, {"test"}]


def test_a_lazy_run_scores_no_unreadable_image(tmp_path, photos):
    root = shutil.copytree(photos, tmp_path / "photos")
    (root / "val/red/broken.png").write_bytes(b"no image")
    dataset = load_folder(root, decode="lazy", skip_unreadable=True)
    assert len(dataset.splits["validation"]) == len(list((photos / "val").rglob("*.png")))


def test_empty_rows_are_not_taken_for_images_without_labels(tmp_path):
    cells = ["a", "b", "a b"] * 4 + [""] * 5
    for number in range(len(cells)):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [("file", "tags"), *((f"{n}.png", cell) for n, cell in enumerate(cells))]
    options = {"source": "csv", "labels": str(write_table(tmp_path / "labels.csv", rows))}
    with pytest.raises(UserError, match=r"5 rows have no label.*data.empty_labels"):
        load(tmp_path, "several", **options)
    for meaning, count in (("unlabelled", 12), ("none", 17)):
        assert len(load(tmp_path, "several", empty_labels=meaning, **options).targets) == count


def test_evaluate_reads_numbers_as_training_did_and_leaves_out_its_images(runs):
    folder, values = runs.folder, np.linspace(-1.75, 1.75, 15)
    for number in range(15):
        picture(number).save(folder / f"{number}.png")
    cells = [(f"{n}.png", f"{value:.3f}".replace(".", ",")) for n, value in enumerate(values)]
    labels = write_table(folder / "a.csv", [("file", "Größe"), *cells], "cp1252", delimiter=";")
    reading = f"data.labels={labels}", "data.encoding=cp1252", "data.decimal=comma"
    run = runs.train("run", "data=csv", f"data.root={folder}", "task=regression", *reading, QUICK)
    scores = evaluate(load_model(run.path), labels)
    assert (scores["samples"], scores["left_out"]) == (3, 12)
    assert scores["mae"] == pytest.approx(run.summary["validation"]["mae"], rel=1e-4)
    augment = json.dumps(run.path.joinpath("config.yaml").read_text())
    assert all(f"{key}\\n" in augment for key in ("flip: false", "min_area: 1.0", "jitter: 0.0"))

    other = write_table(folder / "b.csv", [("file", "mass"), *cells], delimiter=";")
    with pytest.raises(UserError, match="Größe"):
        evaluate(load_model(run.path), other)


@pytest.mark.parametrize("count", [3, 59, 400])
def test_a_threshold_vouches_only_for_what_its_sample_can(count):
    scores = np.linspace(0.1, 0.9, count)[:, None]
    for *_, recall, _, sure in threshold_rows(scores, np.zeros(count, int), ["a"]):
        test = stats.binomtest(round(recall * count), count, alternative="greater")
        assert sure == pytest.approx(test.proportion_ci(0.95).low, abs=1e-3)


def test_the_report_shows_the_test_split(runs, photos):
    root = shutil.copytree(photos, runs.folder / "photos")
    make_photos(root / "test", {"red": 2, "green": 2, "blue": 2}, seed=9)
    run = runs.train("run", f"data.root={root}", QUICK, report=True)
    assert "Confusion matrix of the test images" in (run.path / "report.html").read_text("utf-8")
    mistakes = json.loads((run.path / "mistakes.json").read_text())["mistakes"]
    assert len(mistakes) == round(6 * (1 - run.summary["test"]["accuracy"])) > 0


def test_a_colour_profile_is_applied(tmp_path):
    colour = Image.new("RGB", (16, 16), (200, 40, 90))
    srgb, lab = (ImageCms.createProfile(name) for name in ("sRGB", "LAB"))
    converted = ImageCms.profileToProfile(colour, srgb, lab, outputMode="LAB")
    converted.save(tmp_path / "a.tif", icc_profile=ImageCms.ImageCmsProfile(lab).tobytes())
    pixels = decode((tmp_path / "a.tif").read_bytes(), SMALL)
    assert pixels[0, 0] == pytest.approx([200, 40, 90], abs=3)


@pytest.mark.parametrize("ink", ["white", "black"])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink):
    drawing = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(drawing).rectangle((8, 8, 24, 24), ink)
    drawing.save(tmp_path / "a.png")
    assert np.ptp(decode((tmp_path / "a.png").read_bytes(), SMALL)) == 255


def test_no_command_writes_over_a_file_of_another_kind(runs, photos):
    run = runs.train("run", QUICK)
    photo = shutil.copy(next(photos.rglob("*.png")), runs.folder / "photo.png")
    labels = write_table(runs.folder / "labels.csv", [("path", "label"), ("photo.png", "red")])
    before = run.snapshot(), photo.read_bytes(), labels.read_bytes()
    for target in (photo, labels, run.path / "model/model.safetensors"):
        for name, *inputs in (("predict", photo), ("embed", photo), ("export",), ("report",)):
            output = command(name, run.path, *inputs, "--output", target, status=1)
            assert "left as it is" in output.err
    assert (run.snapshot(), photo.read_bytes(), labels.read_bytes()) == before
    for _ in range(2):
        command("predict", run.path, photo, "--output", runs.folder / "answers.csv")

    shutil.rmtree(run.path / "checkpoints")
    weights = (run.path / "model/model.safetensors").read_bytes()
    with pytest.raises(UserError):
        runs.train("run", QUICK, "seed=5")
    assert (run.path / "model/model.safetensors").read_bytes() == weights


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_runs_none_of_its_code(runs):
    run, mark = runs.train("run", "run.max_steps=2"), runs.folder / "ran"
    for index in run.path.rglob(".metadata"):
        index.write_bytes(pickle.dumps(Touch(mark)))
    with pytest.raises(UserError):
        runs.train("run", "run.max_steps=3")
    assert not mark.exists()


class Attribute:
    def __reduce__(self):
        return getattr, ("any object", "__class__")


def test_an_index_may_name_the_members_of_enums_as_python_3_11_2_does(runs, monkeypatch):
    def by_name(member, _protocol):
        return getattr, (type(member), member.name)

    monkeypatch.setattr("enum.Enum.__reduce_ex__", by_name)
    run = runs.train("run", "run.max_steps=2")
    assert b"getattr" in (run.checkpoints()[-1] / ".metadata").read_bytes()
    assert [event["step"] for event in runs.train("run", "run.max_steps=3").events("resume")] == [2]
    with pytest.raises(UserError, match="would call builtins"):
        _IndexUnpickler(io.BytesIO(pickle.dumps(Attribute()))).load()


def test_a_token_reaches_no_file_or_console_and_the_run_resumes(runs, capsys):
    token = "+data.args.token=hf_0123456789abcdef"
    runs.train("run", token, "run.max_steps=2")
    run = runs.train("run", token, "run.max_steps=3")
    assert run.summary["steps"] == 3
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert b"0123456789abcdef" not in stored + "".join(capsys.readouterr()).encode()


def test_tiny_images_train_with_the_gradients_of_fp32(runs):
    # On a CPU with bf16, the last stage's convolutions would see a map of one pixel.
    words = "data.image_size=16", "run.max_steps=3", "thaw=full"
    exact = runs.train("exact", *words, "precision=fp32").stored("model.")
    chosen = runs.train("chosen", *words, "precision=auto").stored("model.")
    assert all(chosen[name].equal(weight) for name, weight in exact.items())
