"""Which of several runs is best, and whether its lead means anything."""

import base64
import re
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest, chi2_contingency

from finetune_app.cli.commands import main
from finetune_app.core.run_folder import RunFolder
from finetune_app.report.runs import RunView, verdict


def _run(tmp_path, name, score, interval, metric="accuracy", task="single_label"):
    scores = {metric: score, "interval": {metric: interval} if interval else {}}
    summary = {"task": task, "select": metric, "validation": scores}
    return RunView(RunFolder(tmp_path / name), summary, [], [], {}, "validation")


def _counted(tmp_path, name, right, images):
    interval = binomtest(right, images).proportion_ci(method="wilson")
    return _run(tmp_path, name, right / images, list(interval))


def test_a_lead_is_beyond_noise_where_a_test_of_two_shares_says_so(tmp_path):
    outcomes = []
    counts = np.random.default_rng(0).integers(140, 199, (60, 2))
    for worse, better in np.sort(counts).tolist():
        p = chi2_contingency([[worse, 200 - worse], [better, 200 - better]], False).pvalue
        if worse < better and not 0.04 < p < 0.06:
            runs = _counted(tmp_path, "a", worse, 200), _counted(tmp_path, "b", better, 200)
            assert verdict(runs).startswith(f"Best: {tmp_path / 'b'},")
            assert ("beyond noise" in verdict(runs)) == (p < 0.05)
            outcomes.append(p < 0.05)
    assert set(outcomes) == {True, False}


def test_the_lowest_error_wins_and_only_close_runs_are_named(tmp_path):
    runs = [
        _run(tmp_path, name, error, [error - 1, error + 1], "mae", "regression")
        for name, error in (("far", 9.0), ("best", 4.0), ("close", 5.0))
    ]
    killed = RunView(RunFolder(tmp_path / "killed"), {}, [], [], {}, "validation")
    text = verdict([killed, *runs]).replace(f"{tmp_path}/", "")
    assert text.startswith("Best: best, with a validation MAE of 4 against 5 for close.")
    assert text.endswith("within noise of close.")
    assert verdict([runs[0], _counted(tmp_path, "other task", 5, 10)]) == ""
    losses = [_run(tmp_path, str(loss), loss, None, "loss") for loss in (0.5, 0.2)]
    assert re.match(r"Best: \S+0\.2,.*no interval", verdict(losses))


def test_the_report_has_the_winner_a_test_column_and_curves_named_by_settings(runs):
    root = runs.folder / "photos"
    shutil.copytree(runs.photos, root)
    shutil.copytree(root / "val", root / "test")
    next(root.glob("test/red/*")).unlink()
    jobs = [
        runs.train(f"sweep/{job}", f"data.root={root}", f"optim.lr={rate}", "run.max_steps=4")
        for job, rate in enumerate((1e-7, 0.05))
    ]
    assert main(["report", str(runs.folder / "sweep")]) == 0
    page = (runs.folder / "sweep/report.html").read_text("utf-8")
    best = max(jobs, key=lambda run: run.summary["validation"]["accuracy"])
    assert f"Best: {best.path}," in page
    table = page[page.index('class="runs"') : page.index("</table>")]
    header, *rows = (re.findall(r"<t[hd][^>]*>([^<\n]*)", row) for row in table.split("<tr>")[1:])
    tests = [float(row[header.index("Test accuracy")].strip("%")) / 100 for row in rows]
    assert tests == pytest.approx([run.summary["test"]["accuracy"] for run in jobs], abs=1e-3)
    chart = base64.b64decode(re.search(r'each run" src="[^,]*,([^"]*)', page)[1]).decode()
    assert ">0: optim.lr=1e-07<" in chart
    assert ">1: optim.lr=0.05<" in chart
