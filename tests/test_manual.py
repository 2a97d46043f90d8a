"""The manual: its commands run, its links lead somewhere, and its generated pages are current."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image, ImageOps
from support.image_text import image_text_model
from support.photos import make_photos
from support.ranks import CONTEXT, TIMEOUT
from support.runs import REPOSITORY, Run, torchrun_command

from finetune_app.cli.commands import main
from finetune_app.core.config import Config, flatten

GUIDES = REPOSITORY / "docs/guides"
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
BLOCK = re.compile(r"(?:Save this as `(\S+)`(?:(?!```).)*)?```(\w+)\n(.*?)```", re.S)


def test_the_generated_pages_are_current():
    script = runpy.run_path(REPOSITORY / "scripts/write_reference.py")
    for name, page in script["pages"]().items():
        stored = (script["FOLDER"] / name).read_text("utf-8")
        assert stored == page, "Run: python scripts/write_reference.py"


def test_the_readme_and_guides_can_be_read_in_half_an_hour():
    pages = [REPOSITORY / "README.md", *GUIDES.iterdir()]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 10_000


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_key_exists(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", _prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", _prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    keys = flatten(asdict(Config())).keys() | {"data.args", "data.column_kinds", "model.args"}
    keys |= {"model.stages", "model.lora", "augment.transform"}
    sections = "data|model|thaw|train|run|cache|engine|augment|distill|tracker|search|checkpoint"
    named = re.findall(rf"[`' ]((?:{sections})\.[a-z_]+)[=`]", page.read_text("utf-8"))
    files = {name for name in named if name.endswith((".py", ".json", ".onnx", ".safetensors"))}
    assert set(named) - files <= keys or page.name == "CHANGELOG.md"  # which names removed keys


# The guides' commands run as they stand, with overrides added that make the model tiny.


def _tiny(words):
    tiny = ["tracker=none", "data.group_look_alikes=false", "cache.dir=cache"]
    if "+experiment=auto" in words:
        search = "search.models=[test_resnet]", "search.image_sizes=[32]"
        return [*tiny, *search, "model.pretrained=false", "run.max_steps=2"]
    if "+experiment=update" in words:
        return [*tiny, "run.max_steps=2"]
    model = "model=timm", "model.name=test_resnet", "model.pretrained=false", "data.image_size=32"
    is_short = "+experiment=distill" in words or "--multirun" in words
    return [*tiny, *model, *["run.max_steps=2"] * is_short]


def _run_here(folder, output, words, code=""):
    os.chdir(folder)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if code:
        exec(code, {})
    else:
        sys.exit(main(words))


def _run(folder, words, code=""):
    output = "log.txt"
    if ">" in words:
        *words, _, output = words
    process = CONTEXT.Process(target=_run_here, args=(folder, output, words, code))
    process.start()
    process.join(TIMEOUT)
    assert process.exitcode == 0, (words or code, (folder / "log.txt").read_text()[-3000:])


def _label(sheet):
    """As the reader would. Each photo's name tells its class."""
    table = pd.read_csv(sheet)
    names = ["hat", "shoes", "summer dress"]
    table["label"] = [names[int(Path(path).name.split("-")[1])] for path in table.path]
    table.to_csv(sheet, index=False)


def _follow_command(folder, line):
    program, *words = shlex.split(line)
    if program == "torchrun":
        command = torchrun_command("--standalone", "--local-addr=127.0.0.1", *words, *_tiny(words))
        subprocess.run(command, cwd=folder, check=True, timeout=TIMEOUT)
        return
    assert program == "finetune-app"
    if words[0] in ("train", "plan"):
        words += _tiny(words)
    elif words[0] == "zero-shot":
        words += ["--model", str(image_text_model(folder / "siglip"))]
    elif words[:2] == ["suggest", "auto"]:
        words[1] = "runs/first/model"  # `auto` would download weights
    _run(folder, words)
    if words[0] == "suggest":
        _label(folder / words[-1])


def _follow(folder, guide):
    blocks = BLOCK.findall((GUIDES / guide).read_text("utf-8"))
    for file, language, text in blocks:
        if file:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text)
        elif language == "bash":
            for line in text.replace("\\\n", "").splitlines():
                _follow_command(folder, line)
        elif language == "python":
            overrides = _tiny(["+experiment=auto"])
            _run(folder, [], text.replace("minutes=5)", f"minutes=5, overrides={overrides})"))


@pytest.fixture
def project(tmp_path):
    """The folders and files that the guides speak of."""
    classes = {"hat": 40, "shoes": 40, "summer dress": 40}
    make_photos(tmp_path / "photos", dict.fromkeys(classes, 30), seed=0)
    make_photos(tmp_path / "labelled_photos", dict.fromkeys(classes, 8), seed=1)
    make_photos(tmp_path / "new_photos", {".": 2}, seed=2)
    make_photos(tmp_path / "unlabelled", classes, seed=3)
    make_photos(tmp_path / "more_photos", dict.fromkeys([*classes, "scarf"], 8), seed=4)
    for path in tmp_path.glob("more_photos/scarf/*"):  # or they would have the colour of hats
        ImageOps.invert(Image.open(path)).save(path)
    make_photos(tmp_path / "parts", {"good": 12, "scratched": 12}, seed=5)
    make_photos(tmp_path / "new_parts", {".": 2}, seed=6)
    Image.new("RGB", (30, 20)).save(tmp_path / "photo.jpg")
    rows = [(path.relative_to(tmp_path), path.parent.name) for path in tmp_path.glob("photos/*/*")]
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(tmp_path / "labels.csv", index=False)
    shutil.copy(REPOSITORY / "train.py", tmp_path)
    return tmp_path


# What each guide leaves behind. Those that say so start from the first one's run.
RESULTS = {
    "first-model.md": ["runs/first/report.html", "predictions.csv", "heat"],
    "own-experiment.md": ["runs/mine/report.html", "runs/rates/report.html"],
    "few-labels.md": ["runs/round2/out_of_fold.csv", "runs/names1/model"],
    "small-defects.md": ["marked", "found.jsonl", "flagged.csv", "sheets.jsonl"],
    "update-and-compare.md": ["changes.html", "comparison.json"],
    "ship.md": ["model.onnx", "small.onnx", "runs/small/model"],
    "stale-hook.md": [],
}


@pytest.mark.slow
@pytest.mark.parametrize("guide", sorted(path.name for path in GUIDES.iterdir()))
def test_a_guide_can_be_followed(project, guide):
    if guide in ("few-labels.md", "update-and-compare.md", "ship.md"):
        first = "finetune-app train +experiment=auto data.root=photos/ run.dir=runs/first"
        _follow_command(project, first)
    _follow(project, guide)
    assert [name for name in RESULTS[guide] if not (project / name).exists()] == []
    if guide == "own-experiment.md":
        run = Run(project / "runs/mine")
        assert [phase["name"] for phase in run.summary["phases"]][-1] == "everything"
        assert "label_smoothing: 0.1" in (run.path / "config.yaml").read_text()  # from `folder`
