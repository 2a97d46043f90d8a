"""What users type: overrides, their own configs, plans and help."""

import itertools
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from support.runs import TRAIN_PY, Run

from finetune_app.cli.commands import main
from finetune_app.cli.compose import CONF, compose
from finetune_app.core.errors import UserError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batchsize=8", "Unknown config key 'data.batchsize'. Nearest: data.batch_size"),
        ("+data.batchsize=8", "Unknown config key 'data.batchsize'"),
        ("optim.lrr=1", "Nearest: optim.lr"),
        ("+model.widht=3", "Unknown config key 'model.widht'"),
        ("data.batch_size=many", "Bad value for 'data.batch_size'"),
        ("data.batch_size=0", "data.batch_size must be a number above 0, not 0"),
        ("optim.lr=fast", "optim.lr must be a number"),
        (
            "optim.lr='0.001'",
            "optim.lr must be a number, .*, not the text '0.001'",
        ),
        ("optim.lr=nan", "optim.lr must be a number"),
        ("precision=fp8", "precision must be one of auto, fp32, bf16, fp16"),
        ("cache.trunk=maybe", "cache.trunk must be one of"),
        ("thaw.phases.0.epochs=-1", "thaw.phases.0.epochs must be"),
        ("thaw.phases=[{thaw:[head],epoch:1}]", "Unknown config key '.*epoch'"),
        ("thaw=gradul", "Choose from: .*gradual"),
        ("experiment=folder", r"\+experiment=NAME"),
        ("model=timm", r"model\.name="),
        ("thaw=file", r"thaw\.file"),
        ("seed=1,2", "--multirun"),
    ],
)
def test_a_mistake_is_one_short_message(override, message):
    with pytest.raises(UserError, match=message) as raised:
        compose([override])
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize(
    "name", ["a,b", "[2024] (new)", "été 写真", "a=b", "~x", "007", "it's", "${HOME}", "a\\"]
)
def test_any_path_can_be_typed_as_it_is(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert compose(["data=folder", f"data.root={name}"]).data.root == name


def test_other_text_is_shown_with_quoting_that_works():
    assert compose(["run.dir=runs/été, [1]"]).run.dir == "runs/été, [1]"
    with pytest.raises(UserError) as raised:
        compose(["thaw.phases.0.name=tête [1]"])
    advice = shlex.split(str(raised.value).partition("write: ")[2])
    assert compose(advice).thaw.phases[0].name == "tête [1]"


def test_every_rank_composes_a_models_arguments_in_one_order():
    names = list("abcdefgh")
    config = compose(["model._target_=my.Net", *(f"+model.{name}=1" for name in names)])
    assert list(config.model.args) == names  # cache keys depend on it


@pytest.mark.parametrize(
    "more", [[], ["+experiment=folder", "+model.width=3"], ["optim=sgd", "cache.trunk=true"]]
)
def test_the_suites_configs_are_those_of_the_command_line(runs, more):
    assert runs.config("a, b", *more) == compose(runs.overrides("a, b", *more))


def test_an_experiment_leaves_every_group_free():
    for experiment, (group, option) in itertools.product(
        ["quickstart", "folder"], [("thaw", "lp_ft"), ("optim", "sgd")]
    ):
        root = ["data.root=."] if experiment == "folder" else []
        chosen = compose([f"+experiment={experiment}", f"{group}={option}", *root])
        chosen = chosen.with_values({"thaw.least_gain": None})  # no phase of lp_ft is optional
        assert getattr(chosen, group) == getattr(compose([f"{group}={option}"]), group)


def test_users_add_their_own_configs(runs, capsys):
    files = {
        "model/mine.yaml": "_target_: support.nets.Net\nwidth: 7\n",
        "thaw/mine.yaml": "phases:\n- {name: tête, thaw: [head], epochs: 1}\n",
        "experiment/mine.yaml": "# @package _global_\ndefaults:\n- override /model: mine\n"
        "- override /thaw: mine\n- override /tracker: none\ndata: {image_size: 8}\n",
    }
    for name, text in files.items():
        path = runs.folder / "my conf" / name
        path.parent.mkdir(parents=True)
        path.write_text(text, "utf-8", newline="\r\n")
    arguments = ["--config-dir", "my conf", "+experiment=mine", "cache.dir=cache"]
    command = [sys.executable, "-m", "finetune_app", *arguments, "run.dir=run"]
    controller, terminal = pty.openpty()
    streams = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(command, cwd=runs.folder, **streams) as process:
        os.close(terminal)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - the end of a terminal
            while True:
                screen += os.read(controller, 4096)
    assert process.returncode == 0, screen
    assert all(
        part in screen.decode()
        for part in ("training loss", "images a second", "━", "The shipped model")
    )
    # A line is printed where the bar was erased, and not behind its time left.
    assert not re.search(r"[\d-]:[\d-]{2}(\x1b\[0m)?(Step|The|Phase) ", screen.decode())
    run = Run(runs.folder / "run")
    assert run.summary["classes"] == list("0123456789")
    assert run.best_weights()["fc.weight"].shape == (10, 7)

    arguments[1] = str(runs.folder / "my conf")
    arguments[3] = f"cache.dir={runs.folder / 'cache'}"
    assert main(["plan", *arguments]) == 0
    assert "Phase 0 (tête)" in capsys.readouterr().out


@pytest.mark.parametrize("body", ["seed: 1", "defaults: [override /thaw: full]"])
def test_an_experiment_whose_header_hydra_misses_is_explained(tmp_path, body):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{body}", "utf-8-sig")
    with pytest.raises(UserError, match="byte order mark"):
        compose(["+experiment=mine"], tmp_path)


def test_plan_shows_phases_memory_and_units_and_trains_nothing(runs, capsys):
    model = ("model._target_=null", "thaw.phases=[{thaw:[head],epochs:2},{thaw:[layer4],steps:3}]")
    overrides = runs.overrides(
        "run", *model, "wrap=blocks", "run.max_steps=8", "thaw.depth_decay=1"
    )
    assert main(["plan", *overrides[:3], "--ranks", "4", *overrides[3:]]) == 0
    output = " ".join(capsys.readouterr().out.split())
    # ResNet-18 has 11,176,512 parameters below its head, 8,393,728 of them in layer4.
    for expected in (
        "on 4 processes, FSDP1",
        "Phase 0 (phase 0): 8 steps (2 epochs) trains head: 1,539 of 11,178,051",
        "trains layer4, head: 8,395,267",
        "head 0.01, layer4 0.01",
        "11.2 MB parameters, 8.4 MB gradients, 16.8 MB optimizer",
        "layer4.1 4,720,640",
        "Phase 'phase 1' is never reached",
        "Never thawed: stem, layer1, layer2, layer3.",
    ):
        assert expected in output
    assert not (runs.folder / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("thaw.phases.1.thaw=[layr3]", "Nearest: layer3"),
        ("model._target_=no.Such", "Cannot import _target_ 'no.Such'"),
        ("+model.depth=3", "unexpected keyword argument 'depth'"),
        ("+optim.nesterov=true", "unexpected keyword argument 'nesterov'"),
        ("train.class_weights=[1,2]", "2 values for 3 classes"),
        ("train.accumulate=13", "too small"),
        ("precision=fp16", "needs a GPU"),
    ],
)
def test_plan_reports_what_would_stop_the_run(runs, capsys, override, message):
    assert main(["plan", *runs.overrides("run"), override]) == 1
    assert message in capsys.readouterr().err


def _python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_help_lists_every_option_without_importing_torch():
    listed = _python("-X", "importtime", TRAIN_PY, "--help")
    for path in CONF.glob("*/*.yaml"):
        [line] = [x for x in listed.stdout.splitlines() if x.startswith(f"{path.parent.name}: ")]
        assert path.stem in line.replace(",", "").split()
    program = "from finetune_app.cli.commands import main; main(['--help'])"
    commands = _python("-X", "importtime", "-c", program)
    assert all(name in commands.stdout for name in ("plan", "predict", "evaluate", "export"))
    assert "torch" not in listed.stderr + commands.stderr


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("a${seed}", "a0"), ("${oc.env:NO_SUCH,b}", "b"), ("\\${seed}", "${seed}"), ("${X}", "${X}")],
)
def test_a_path_means_the_same_whether_or_not_it_exists(
    tmp_path, monkeypatch, exists, typed, meant
):
    monkeypatch.chdir(tmp_path)
    if exists:
        (tmp_path / typed).mkdir()
    assert compose([f"run.dir={typed}"]).run.dir == meant


def test_an_escaped_interpolation_stays_text_inside_a_list():
    config = compose([r"tracker.tags=['\${seed}','${seed}']", r"thaw.phases.0.name='\${seed}'"])
    assert (config.tracker.tags, config.thaw.phases[0].name) == (["${seed}", "0"], "${seed}")


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        ("[Not sure, Don't know,007,été]", ["Not sure", "Don't know", "007", "été"]),
        ("[*.[jp]*,masks/*]", ["*.[jp]*", "masks/*"]),
        ("['a,b',c]", ["a,b", "c"]),
        ("[c, 'a,b']", ["c", "a,b"]),
        ("[]", []),
    ],
)
def test_a_list_of_names_can_be_typed_as_it_is(typed, items):
    assert compose([f"data.ignore_labels={typed}"]).data.ignore_labels == items


@pytest.mark.parametrize(
    "override",
    [
        "+model.x=" + "[" * 400 + "]" * 400,
        "+model.x=" + "{a:" * 400 + "1" + "}" * 400,
        "run.dir=" + "${" * 400 + "seed" + "}" * 400,
        "+model" + ".a" * 400 + "=1",
    ],
    ids=["lists", "dicts", "interpolations", "keys"],
)
def test_deep_nesting_is_refused(override):
    with pytest.raises(UserError, match="nested more than 16 deep") as raised:
        compose([override])
    assert len(str(raised.value)) < 200
