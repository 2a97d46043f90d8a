"""`finetune_app.train`, and the Python calls on DataFrames, folders and arrays."""

import os
import random
import signal
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support.datasets import load

import finetune_app


def global_state():
    generators = (torch.get_rng_state().tolist(), random.getstate())
    return generators, torch.get_num_threads(), signal.getsignal(signal.SIGINT), dict(os.environ)


def table(photos):
    paths = sorted((photos / "train").rglob("*.png"))
    files = [str(path.relative_to(photos)) for path in paths]
    return pd.DataFrame({"file": files, "label": [path.parent.name for path in paths]})


def test_no_submodule_hides_a_public_function():
    import_module("finetune_app.run.train")  # and with it nearly every other one
    for name in finetune_app.__all__:
        assert callable(getattr(finetune_app, name))


def test_training_on_a_frame_and_predicting_any_form_of_it(runs, photos, capsys):
    words = [word for word in runs.overrides("run") if not word.startswith(("data=", "run.dir"))]
    options = {"folder": runs.folder / "a, run", "overrides": [*words, "+experiment=folder"]}
    frame = table(photos)
    before = global_state()
    result = finetune_app.train(frame, **options)
    assert global_state() == before
    assert "run: finetune-app predict" in capsys.readouterr().out

    model = result.model
    scores = result.summary["validation"]
    assert finetune_app.evaluate(model, frame)["confusion_matrix"] == scores["confusion_matrix"]
    expected = finetune_app.predict(model, [photos / name for name in frame.file])
    arrays = np.stack([Image.open(photos / name) for name in frame.file])
    for images in (frame, arrays, pd.DataFrame({"image": list(arrays)})):
        assert finetune_app.predict(model, images) == expected
    listed = pd.DataFrame(finetune_app.predict(model, photos / "train")).set_index("path")
    paths = [str(photos / name) for name in frame.file]
    assert listed.label[paths].tolist() == [answer["label"] for answer in expected]
    assert finetune_app.embed(model, arrays[0]).shape[0] == 1

    with pytest.raises(ValueError, match=r"data\.labels"):
        finetune_app.train(frame[1:], **options)


def test_absolute_paths_start_no_scan_of_the_root(tmp_path, photos):
    frame = table(photos)
    frame.assign(file=[photos / name for name in frame.file]).to_csv(
        tmp_path / "a.csv", index=False
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "unlisted.png")
    dataset = load(tmp_path, source="csv", labels=str(tmp_path / "a.csv"))
    assert (len(dataset.targets), dataset.warnings) == (len(frame), [])
