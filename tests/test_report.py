import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from support.photos import make_photos

from finetune_app.cli.commands import main

HOSTILE = ["<script>alert(1)<script>", '"><img src=x onerror=1>', "[bold]$x^{$\x1b[31m", "{{7*7}}"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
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
    assert sum("jpeg" in source[:20] for source in page.sources) == wrong > 0
    assert page.texts.count("passed") == 2
    assert f"partly trained {run.events('validation')[-1]['moved']['layer3']:.2%}" in page.texts
    chart = ElementTree.fromstring(base64.b64decode(page.sources[0].partition(",")[2]))
    assert "<b>$a^{$" in chart.itertext()

    console = capsys.readouterr().out
    assert "[bold]$x^{$\\x1b[31m" in console
    assert "\x1b" not in console


def test_200_classes_get_a_map_and_a_list_in_place_of_a_grid(runs):
    root = make_photos(runs.folder / "photos", {f"class {n:03}": 2 for n in range(200)})
    run = runs.train("run", f"data.root={root}", "run.max_steps=1", report=True)
    page = Page(run.path / "report.html")
    assert "Most confused pairs" in page.texts
    assert {f"class {n:03}" for n in range(200)} <= set(page.texts)
    assert (run.path / "report.html").stat().st_size < 400_000


def test_several_runs_are_compared_and_a_killed_one_is_shown(runs):
    finished, killed = runs.train("finished"), runs.train("killed", "run.max_steps=6")
    (killed.path / "summary.json").unlink()
    output = runs.folder / "both.html"
    assert main(["report", str(finished.path), str(killed.path), "--output", str(output)]) == 0
    page, summary = Page(output), finished.summary
    assert "2 runs compared" in page.texts
    assert f"{summary['validation']['accuracy']:.1%}" in page.texts
    assert f"{summary['seconds']:.1f} s" in page.texts
    assert f"{summary['peak_memory_bytes'] / 1e6:.0f} MB" in page.texts
    assert "was killed" in page.text
    assert main(["report", str(runs.folder)]) == 1
