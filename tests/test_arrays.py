"""Arrays, tensors, PIL images and DataFrames give what the plain file gives, or are refused."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from support.datasets import load
from support.photos import picture
from support.runs import Runs

from finetune_app import embed, evaluate, load_model, predict
from finetune_app.data.images.arrays import as_content
from finetune_app.data.images.decode import decode, upright
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.spec import Conventions, LabelSpec
from finetune_app.data.sources.files import TrainedLabels
from finetune_app.data.sources.frames import images_of, save_frame

COLOUR = np.array(picture(0))
GREY = COLOUR[..., 0]
OF_8_BITS = Preprocessing(is_deep=False)
CLASSES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Photos in images/, and beside it a label file of ids, with flags named for two classes."""
    folder = tmp_path_factory.mktemp("shelf")
    (folder / "images").mkdir()
    (folder / "notes").mkdir()
    for number in range(24):
        picture(number, 2 - number % 3).save(folder / f"images/{number:03}.png")
    frame = pd.DataFrame({"scan": range(24), "label": CLASSES * 8, "red": 1, "green": [0, 1] * 12})
    frame[:18].to_csv(folder / "notes/train.csv", index=False)
    frame[18:].to_csv(folder / "notes/new.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def model(shelf, photos):
    data = "data=csv", f"data.labels={shelf}/notes/train.csv", f"data.root={shelf}/images"
    run = Runs(shelf, photos).train("run", *data, "run.max_steps=2")
    return load_model(run.path / "model", trust_code=True)


def _file(folder, pixels):
    Image.fromarray(pixels).save(folder / "plain.png")
    return folder / "plain.png"


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FORMS = {
    "channels first": (COLOUR.transpose(2, 0, 1), COLOUR),
    "one channel last": (GREY[..., None], GREY),
    "one channel first": (GREY[None], GREY),
    "a batch of one": (COLOUR[None], COLOUR),
    **{f"grey {t}": (GREY.astype(t), GREY) for t in ("i2", "u2", ">u2", "i4", "u4", "i8", "f4")},
    **{f"colour {t}": (COLOUR.astype(t), COLOUR) for t in ("u2", "i8", "u8", "f8")},
    "int8": ((GREY // 2).astype("i1"), GREY // 2),
    "bool": (GREY > 99, (GREY > 99).astype("u1") * 255),
    "from 0 to 1": (COLOUR / 255, COLOUR),
    "a tensor": (torch.tensor(COLOUR).permute(2, 0, 1) / 255, COLOUR),
    "a file's bytes": (_png(COLOUR), COLOUR),
    "a cell of Parquet": ({"bytes": _png(COLOUR), "path": "lost.png"}, COLOUR),
    "PIL of 32 bits": (Image.fromarray(GREY).convert("I"), GREY),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_image_in_any_form_is_the_plain_file(model, tmp_path, form):
    image, plain = FORMS[form]
    path = _file(tmp_path, plain)
    assert torch.equal(model.preprocess(image), model.preprocess(path))
    frame = pd.DataFrame({"image": pd.Series([image], dtype=object), "label": "red"})
    for images in ([image], frame):
        np.testing.assert_array_equal(embed(model, images), embed(model, path))
    assert evaluate(model, frame)["loss"] == evaluate(model, frame.assign(image=[path]))["loss"]
    if form != "int8":
        labels = save_frame(frame, tmp_path / "saved")
        [saved] = set(labels.parent.iterdir()) - {labels}
        np.testing.assert_array_equal(Image.open(saved), plain)


@pytest.mark.parametrize("white", [1, 255])
def test_resized_floats_are_rounded_to_their_levels(white):
    levels = np.array([[-12, 0.2, 99.7], [254.9, 255.0001, 270]])
    pixels = np.array(as_content(levels * white / 255, OF_8_BITS))
    assert pixels.tolist() == [[0, 0, 100], [255, 255, 255]]


def test_scaled_floats_are_refused_where_the_range_would_make_them_black():
    trained = Preprocessing(value_range=(100, 4000), is_deep=True)
    with pytest.raises(ValueError, match=r"from 0 to 1.* 100 to 4000"):
        as_content(GREY / 255, trained)
    shown = upright(as_content(np.full((8, 8), 880.0), trained), trained)
    assert np.unique(shown).tolist() == [51]


def test_a_stack_gives_an_answer_for_each_image_unless_it_could_be_one(model):
    colours = np.stack([picture(number) for number in range(5)])
    greys = colours[..., 0]
    for stack, images in (
        (colours.transpose(0, 3, 1, 2).astype(int), colours),
        (torch.tensor(colours).permute(0, 3, 1, 2), colours),
        (torch.tensor(COLOUR).permute(2, 0, 1), [COLOUR]),
        (GREY[..., None], [GREY]),
        *((stack, greys) for stack in (greys, greys[..., None], greys[:, None])),
    ):
        np.testing.assert_array_equal(embed(model, stack), embed(model, list(images)))
    with pytest.raises(ValueError, match=r"channels first, or 3 grey.*\[array\]"):
        predict(model, greys[:3])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (COLOUR / 99 - 1, "without normalising"),
        (GREY.astype(int) + 200, "values from 2"),
        (GREY.ravel(), "height, width and channels"),
        (np.zeros((20, 24, 8), "u1"), "8 band"),
        (GREY.tolist(), "An image is a path"),
    ],
    ids=range(5),
)
def test_an_array_that_is_no_such_image_names_the_cause(model, image, message):
    for read in (model.preprocess, lambda image: predict(model, [image])):
        with pytest.raises(ValueError, match=message):
            read(image)


def _load_frame(folder, frame, kind="one", **options):
    return load(folder, kind, source="csv", labels=str(save_frame(frame, folder)), **options)


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_a_dark_image_among_deep_ones_stays_dark(tmp_path, channels):
    arrays = np.random.default_rng(0).integers(0, 65536, (6, channels, 20, 24))
    arrays[0] //= 256
    frame = pd.DataFrame({"image": list(arrays), "label": list("ababab")})
    bands = list(range(1, 7)) if channels == 6 else None
    dataset = _load_frame(tmp_path, frame, bands=bands)
    chosen = Preprocessing.from_record(dataset.preprocessing.to_record())
    trained = dataset.images.read(np.arange(6)).numpy()
    predicted = [decode(as_content(a, chosen), chosen) for a in arrays]
    assert sorted(p.tobytes() for p in predicted) == sorted(p.tobytes() for p in trained)
    assert (predicted[0].max(), round(predicted[1].mean(), -2)) == (1, 100)


def test_an_opened_tiff_keeps_its_bands(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 5), photometric="minisblack")
    with Image.open(tmp_path / "a.tif") as image:
        assert as_content(image, OF_8_BITS) == (tmp_path / "a.tif").read_bytes()


def _phone_photo():
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({256: 24, 257: 20, 274: 6})
    Image.fromarray(COLOUR).save(file, "PNG", exif=exif)
    return Image.open(file)


def _with_clear_colour():
    image = Image.fromarray(COLOUR).quantize(4)
    image.info["transparency"] = 0
    return image


def _on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


TURNED = np.rot90(COLOUR, -1)
EDITS = {
    "opened": (_phone_photo, TURNED),
    "made upright": (lambda: ImageOps.exif_transpose(_phone_photo()), TURNED),
    "turned by hand": (lambda: _phone_photo().rotate(-90, expand=True), TURNED),
    "cropped": (lambda: _phone_photo().crop((0, 0, 8, 20)), np.rot90(COLOUR[:, :8], -1)),
    "a clear colour": (_with_clear_colour, np.array(_on_white(_with_clear_colour()))[..., :3]),
    **{
        mode: (partial(picture(0).convert, mode), picture(0).convert(mode).convert("RGB"))
        for mode in ("1", "P", "LA", "CMYK", "HSV", "YCbCr")
    },
}


@pytest.mark.parametrize("edit", EDITS)
def test_training_and_prediction_see_a_pil_image_as_it_is_meant(tmp_path, edit):
    make, expected = EDITS[edit]
    save_frame(pd.DataFrame({"image": [make()], "label": "a"}), tmp_path)
    [saved] = (path for path in tmp_path.iterdir() if path.suffix != ".jsonl")
    for content in (saved.read_bytes(), as_content(make(), OF_8_BITS)):
        np.testing.assert_array_equal(upright(content, Preprocessing()), expected)


INDEXES = {
    "shuffled": lambda frame: frame.set_axis([9, 9, 4, 7]),
    "reset twice": lambda frame: frame.reset_index().reset_index(),
    "saved twice": lambda frame: frame.assign(**{"Unnamed: 0": range(4), "Unnamed: 0.1": range(4)}),
    "named numbers": lambda frame: frame.rename_axis("sample"),
    "the files": lambda frame: frame.set_index("file"),
    "the files, unnamed": lambda frame: frame.set_index("file").rename_axis(None),
    "two levels": lambda frame: pd.concat([frame[:2], frame[2:]], keys=[5, 6]),
    "a level that is a column": lambda frame: frame.set_index("kg", append=True, drop=False),
    "dates": lambda frame: frame.set_axis(pd.date_range("2020", periods=4, name="day")),
    "a column vector": lambda frame: frame.assign(kg=list(frame[["kg"]].to_numpy())),
    "tensors": lambda frame: frame.assign(kg=pd.Series([*torch.tensor(frame.kg)], dtype=object)),
    "two header rows": lambda frame: frame.set_axis(
        pd.MultiIndex.from_tuples([("file", ""), ("kg", "")]), axis=1
    ),
}


@pytest.mark.parametrize("form", INDEXES)
def test_an_index_is_never_a_target(shelf, tmp_path, form):
    frame = pd.DataFrame({"file": [f"00{n}.png" for n in range(4)], "kg": [1.125, 2, 3, 4]})
    options = {"root": str(shelf / "images"), "decimal": "comma"}
    source = _load_frame(tmp_path, INDEXES[form](frame), "numbers", **options).source
    assert (source.classes, source.targets.ravel().tolist()) == (["kg"], [1.125, 2, 3, 4])


@pytest.mark.parametrize(
    "labels",
    [list(np.array([[7], [3], [3], [7]])), [[[7]], [[3]], [[3]], [[7]]], [b"7", b"3", b"3", b"7"]],
    ids=["a column vector", "nested lists", "bytes"],
)
def test_classes_in_other_types(shelf, tmp_path, labels):
    frame = pd.DataFrame({"file": range(4), "label": labels})
    source = _load_frame(tmp_path, frame, root=str(shelf / "images")).source
    assert [source.label(row) for row in range(4)] == list("7337")


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3), "a column vector for each"])
def test_flags_in_vectors_are_no_pictures(shelf, tmp_path, shape):
    flags = np.array([[1, 0, 0], [0, 1, 1], [1, 1, 0], [0, 0, 1]])
    if isinstance(shape, tuple):
        columns = {"label": [row.reshape(shape) for row in flags]}
    else:
        columns = {name: list(flags[:, [at]]) for at, name in enumerate("abc")}
    frame = pd.DataFrame({"file": range(4), **columns})
    source = _load_frame(tmp_path, frame, "several", root=str(shelf / "images")).source
    np.testing.assert_array_equal(source.targets, flags)


def test_pictures_beside_the_column_that_training_read(shelf):
    root = shelf / "images"
    spec = LabelSpec(conventions=Conventions(has_header=True, file_column="scan"))
    trained = TrainedLabels(OneClass, CLASSES, spec, root)
    frame = pd.DataFrame({"scan": ["001.png"], "mask": pd.Series([GREY], dtype=object)})
    assert images_of(frame, trained) == [root / "001.png"]
    [image] = images_of(frame.assign(scan=1), trained)
    assert image is GREY


def test_a_table_names_its_images_as_in_training(model, shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.read_csv(shelf / "notes/new.csv")
    expected = predict(model, [shelf / f"images/{number:03}.png" for number in frame.scan])
    assert predict(model, frame) == predict(model, frame.set_index("scan")) == expected
    accuracy = np.mean(frame.label == [answer["label"] for answer in expected])
    for table in (frame, shelf / "notes/new.csv"):
        scores = evaluate(model, table)
        assert (scores["samples"], scores["accuracy"]) == (6, pytest.approx(accuracy))
    with pytest.raises(ValueError, match="'99' in the column scan, which fits no image"):
        predict(model, frame.assign(scan=99))

    # Its name is also that of a training image.
    (tmp_path / "new").mkdir()
    picture(99).save(tmp_path / "new/001.png")
    assert predict(model, pd.DataFrame({"file": ["new/001.png"]})) == predict(model, "new/001.png")
