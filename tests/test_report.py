"""The HTML report, and the wording that it shares with the console."""

import base64
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.photos import make_photos, picture
from support.planted import planted_set

from finetune_app.cli.commands import main
from finetune_app.core.files import write_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.tasks.registry import new_task
from finetune_app.tracking.console import ConsoleSink
from finetune_app.tracking.recorder import Recorder
from finetune_app.tracking.wording import describe_setup

HOSTILE = ["<script>alert(1)<script>", '"><img src=x onerror=1>', "[bold]$x^{$\x1b[31m", "{{7*7}}"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.texts = []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_is_self_contained_and_names_stay_text(runs, capsys):
    root = make_photos(runs.folder / "photos", dict.fromkeys(HOSTILE, 10))
    phases = "thaw.phases=[{thaw:[head],steps:2,name:'<b>$a^{$'},{thaw:[layer3.0.conv],steps:2}]"
    run = runs.train("run", f"data.root={root}", phases, report=True)
    page = Page(run.path / "report.html")
    assert set(HOSTILE) <= set(page.texts)
    assert "script" not in page.tags
    assert all(source.startswith("data:image/") for source in page.sources)
    wrong = round((1 - run.summary["validation"]["accuracy"]) * 8)
    mistakes = json.loads((run.path / "mistakes.json").read_text())["mistakes"]
    shown = [f"data:image/jpeg;base64,{row['thumbnail']}" in page.sources for row in mistakes]
    assert sum(shown) == wrong > 0
    head = page.texts.index("head")
    assert [text for text in page.texts[head + 1 : head + 8] if text][:2] == ["trained"] * 2
    assert page.texts.count("passed") == 2
    assert f"partly trained {run.events('validation')[-1]['moved']['layer3']:.2%}" in page.texts
    *_, last_chart = (source for source in page.sources if "svg" in source[:20])
    chart = ElementTree.fromstring(base64.b64decode(last_chart.partition(",")[2]))
    assert "<b>$a^{$" in chart.itertext()
    assert f"marks step {run.summary['validation']['step']}, whose model was kept" in page.text
    is_above = run.events("train")[-1]["loss"] > run.events("validation")[-1]["loss"]
    assert ("Training loss lies above validation loss" in page.text) == is_above

    console = capsys.readouterr().out
    assert "Training on CPU: 1 process, fp32." in console
    assert "[bold]$x^{$" in console
    assert "[bold]$x^{$\\x1b[31m" in console
    assert "\x1b" not in console


def test_the_setup_names_an_engine_only_where_one_wraps_the_model():
    assert describe_setup("single", 1, "fp32") == "1 process, fp32"
    assert describe_setup("fsdp2", 1, "fp32") == "1 process, FSDP2, fp32"
    assert describe_setup("fsdp1", 2, "bf16") == "2 processes, FSDP1, bf16"


def test_200_classes_get_a_map_and_a_list_in_place_of_a_grid(runs):
    root = make_photos(runs.folder / "photos", {f"class {n:03}": 2 for n in range(200)})
    run = runs.train("run", f"data.root={root}", "run.max_steps=1", report=True)
    page = Page(run.path / "report.html")
    assert "Most confused pairs of the validation images" in page.texts
    assert {f"class {n:03}" for n in range(200)} <= set(page.texts)
    assert (run.path / "report.html").stat().st_size < 400_000


def test_several_runs_are_compared_and_a_killed_one_is_shown(runs):
    finished = runs.train("finished")
    killed = runs.train("killed", "run.max_steps=6")
    (killed.path / "summary.json").unlink()
    output = runs.folder / "both.html"
    assert main(["report", str(finished.path), str(killed.path), "--output", str(output)]) == 0
    page = Page(output)
    summary = finished.summary
    assert "2 runs compared" in page.texts
    assert f"{summary['validation']['accuracy']:.1%}" in page.texts
    assert f"{summary['seconds']:.1f} s" in page.texts
    assert f"{summary['peak_memory_bytes'] / 1e6:.0f} MB" in page.texts
    assert "was killed" in page.text
    assert main(["report", str(runs.folder)]) == 1


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_each_task_shows_its_metrics_beside_a_guess(runs, task):
    run = runs.train(
        "run", *planted_set(runs.folder / "photos", task), "run.max_steps=2", report=True
    )
    page = Page(run.path / "report.html")
    best = run.summary["validation"]
    metric = run.summary["select"]
    spell = "{:.4f}".format if task == "regression" else "{:.1%}".format
    assert spell(best[metric]) in page.texts
    opening = page.text.partition("All scores")[0]
    assert f"the same answer would score {spell(best['baseline'][metric])}." in opening
    assert "expect {} to {} (a 95%".format(*map(spell, best["interval"][metric])) in opening
    assert f"{best['samples']} validation images" in opening
    assert "too few images" not in page.text


def test_thresholds_are_listed_only_where_the_images_can_show_them(tmp_path):
    folder = _made_up_run(tmp_path, 80)
    header = "class,threshold,precision,recall,flagged,sure_recall\n"
    rows = "class 0,0.9,1,0.7,0.1,0.6\nclass 0,0.25,0.5,1,0.2,0.85\nclass 2,0.125,1,1,0.1,0.3\n"
    folder.thresholds.write_text(header + rows)
    assert main(["report", str(tmp_path)]) == 0
    texts = Page(folder.report).texts
    assert [text for text in texts if text.endswith("% recall")] == ["80% recall"]
    assert "0.25" in texts
    assert not {"0.9", "0.125"} & set(texts)


def test_a_thaw_that_does_harm_is_named_as_discarded(runs, capsys):
    phases = "[{name:head,thaw:[head],solve:true,steps:1},{name:wreck,thaw:[all],steps:3,lr:30}]"
    run = runs.train("run", f"thaw.phases={phases}", report=True)
    assert run.summary["validation"]["step"] == 1
    shipped, advice = capsys.readouterr().out.splitlines()[-2:]
    assert "from phase 0 (head). Further training (wreck) was discarded" in shipped
    assert f"finetune-app predict {run.path / 'model'}" in advice
    assert shipped in Page(run.path / "report.html").text


def test_a_run_that_learns_nothing_promises_nothing(runs):
    root = runs.folder / "noise"
    for number in range(120):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture(number).save(root / "ab"[number % 2] / f"{number}.png")
    run = runs.train("run", f"data.root={root}", report=True)
    assert json.loads((run.path / "review.json").read_text())["suspects"]
    text = Page(run.path / "report.html").text
    assert "do not show that the model beats guessing" in text
    for promise in ("Would more labels help", "Thresholds", "Doubtful labels", "Use the model"):
        assert promise not in text


def test_the_console_does_not_show_300_validations(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("finetune_app.tracking.console.time.monotonic", lambda: 0)
    console = ConsoleSink(RunFolder(tmp_path))
    for step in range(1, 301):
        console.show({"event": "validation", "step": step, "select": "loss", "loss": 1 / step})
    console.show({"event": "end"})
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[1][:-1]) for line in lines] == [1, 2, 3, 4, 5, 300]
    assert lines[-1] == "Step 300: validation loss 0.0033."


def test_a_run_of_format_1_still_gives_a_report(tmp_path):
    stored = str(Path(__file__).parent / "stored/v1/run")
    for folders in ([stored], [stored, stored]):
        assert main(["report", *folders, "--output", str(tmp_path / "report.html")]) == 0
        page = Page(tmp_path / "report.html")
        assert {
            "50.0%",
            "validation accuracy",
            "Confusion matrix of the validation images",
            "5.32%",
        } <= set(page.texts)
        assert "different images" not in page.text


def test_a_comparison_shows_what_differs_and_when_it_is_unfair(runs):
    data = f"data.root={runs.photos / 'train'}", "run.max_steps=1"
    runs.train("sweep/0", *data)
    runs.train("sweep/1", *data, "data.image_size=12")
    assert main(["report", str(runs.folder / "sweep")]) == 0
    page = Page(runs.folder / "sweep/report.html")
    assert "data.image_size" in page.texts
    assert "seed" not in page.texts
    assert "different images" not in page.text
    runs.train("sweep/2", *data, "seed=1")  # which draws another split
    assert main(["report", str(runs.folder / "sweep")]) == 0
    assert "scored on different images" in Page(runs.folder / "sweep/report.html").text


def _made_up_run(path, classes, **extra):
    """A finished run whose model takes every other class for the next."""
    folder = RunFolder(path)
    task = new_task("single_label", [f"class {n}" for n in range(classes)])
    targets = np.arange(classes)
    table = np.stack([targets | 1, np.ones(classes), np.ones(classes)], 1)
    summary = {"status": "finished", "seconds": 1, "classes": task.classes, "test": None, **extra}
    write_record(folder.identity, {})
    write_record(
        folder.summary,
        summary
        | {"validation": task.scores(table, targets) | task.baseline_and_intervals(table, targets)},
    )
    return folder


def test_decisions_are_shown_with_their_evidence(tmp_path):
    folder = _made_up_run(tmp_path, 4, searched=True)
    evidence = [{"candidate": HOSTILE[0], "loss": 0.123456}, {"candidate": "b", "dropped": "slow"}]
    words = {"question": "What next", "choice": HOSTILE[1], "reason": "It gained most."}
    Recorder(folder).record("decision", 3, **words, evidence=evidence)
    assert main(["report", str(tmp_path)]) == 0
    page = Page(folder.report)
    assert {*HOSTILE[:2], "0.1235", "dropped", "slow"} <= set(page.texts)
    for phrase in ("What next", "It gained most.", "optimistic", "right: class 0, class 2."):
        assert phrase in page.text


@pytest.mark.parametrize(("shown", "words"), [(1, "disagree most"), (0, "disagree with none")])
def test_doubtful_labels_are_ranked_and_not_counted(tmp_path, shown, words):
    folder = _made_up_run(tmp_path, 4)
    suspect = {"path": "a.png", "split": "train", "label": "x", "suggested": "y", "thumbnail": ""}
    review = {"checked": 900, "suspect_count": 777 * shown, "suspects": [suspect] * shown}
    write_record(folder.review, review)
    assert main(["report", str(tmp_path)]) == 0
    page = Page(folder.report)
    assert words in page.text
    assert page.texts.count("a.png") == shown
    assert "777 " not in page.text


def test_10000_classes_give_a_short_page(tmp_path):
    folder = _made_up_run(tmp_path, 10_000)
    assert main(["report", str(tmp_path)]) == 0
    assert {"Most confused pairs of the validation images", "class 0", "class 1"} <= set(
        Page(folder.report).texts
    )
    assert folder.report.stat().st_size < 300_000
