"""Whole launches under the real torchrun."""

import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pytest
from support.ranks import TIMEOUT, free_port
from support.reference import reference_weights
from support.runs import TRAIN_PY, Run, assert_same_weights, torchrun, torchrun_command
from support.wandb_server import offline_records, offline_rows

EVENTFUL = "model._target_=support.nets.Eventful"
ARGUMENTS = ("+model.batchnorm=true", "+model.dropout=0.1")


@pytest.mark.slow
def test_a_killed_rank_resumes_in_the_same_unnamed_folder(runs, two_ranks):
    accident = {"ACCIDENT": "SIGKILL:7", "ACCIDENT_MARK": str(runs.folder / "killed")}
    overrides = runs.overrides(None, EVENTFUL, *ARGUMENTS)
    result = torchrun(*overrides, cwd=runs.folder, environment=accident, flags=["--max-restarts=1"])
    assert result.returncode == 0, result.stderr
    [run] = map(Run, (runs.folder / "runs").iterdir())
    assert [event["step"] for event in run.events("resume")] == [4]
    assert (run.summary["engine"], run.summary["world_size"]) == ("fsdp1", 2)
    assert result.stdout.count("The shipped model") == 1
    assert sorted(path.name for path in runs.folder.iterdir()) == ["cache", "killed", "runs"]
    whole = runs.train("whole", EVENTFUL, *ARGUMENTS, on=two_ranks)
    assert_same_weights(run.final_weights(), whole.final_weights())


@pytest.mark.slow
def test_two_agents_resume_once_a_killed_one_is_back(runs, two_ranks):
    mark = runs.folder / "stopped"
    port = free_port()

    def start(node):
        """Ranks go by the nodes' addresses, so the second has the accident."""
        command = torchrun_command(
            "--nnodes=2",
            "--max-restarts=3",
            f"--local-addr=127.0.0.{node}",
            "--rdzv-id=test",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            f"--rdzv-conf=is_host={node == 1},keep_alive_interval=2",
            TRAIN_PY,
            *runs.overrides("run", EVENTFUL, *ARGUMENTS),
        )
        environment = os.environ | {"ACCIDENT": "SIGSTOP:7", "ACCIDENT_MARK": str(mark)}
        # Otherwise torchrun never tells a new agent where the ranks meet.
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return subprocess.Popen(command, cwd=runs.folder, env=environment)

    agents = [start(1), start(2)]
    deadline = time.monotonic() + TIMEOUT
    try:
        while not (mark.exists() and mark.read_text()):
            assert time.monotonic() < deadline
            assert all(agent.poll() is None for agent in agents)
            time.sleep(0.1)
        agents[1].kill()
        os.kill(int(mark.read_text()), signal.SIGKILL)  # its rank
        agents.append(start(2))
        assert [agent.wait(TIMEOUT) for agent in agents] == [0, -signal.SIGKILL, 0]
    finally:
        for agent in agents:
            agent.terminate()
    run = Run(runs.folder / "run")
    assert [event["step"] for event in run.events("resume")] == [4]
    assert (run.summary["engine"], run.summary["world_size"]) == ("fsdp1", 2)
    whole = runs.train("whole", EVENTFUL, *ARGUMENTS, on=two_ranks)
    assert_same_weights(run.final_weights(), whole.final_weights())


def test_sigterm_to_torchrun_saves_on_all_ranks(runs):
    overrides = runs.overrides("run", "thaw.phases=[{thaw:[all],steps:1000000}]")
    command = torchrun_command("--nproc-per-node=2", f"--master-port={free_port()}", TRAIN_PY)
    run = Run(runs.folder / "run")
    events = run.path / "events.jsonl"
    with subprocess.Popen([*command, *overrides]) as agent:
        while agent.poll() is None and not (events.exists() and "validation" in events.read_text()):
            time.sleep(0.1)
        agent.send_signal(signal.SIGTERM)
        agent.wait(TIMEOUT)
    assert run.summary["status"] == "interrupted"
    assert run.checkpoints()[-1].name == f"step-{run.summary['steps']:09d}"


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_that_error(runs):
    overrides = runs.overrides("run", EVENTFUL)
    result = torchrun(*overrides, cwd=runs.folder, environment={"ACCIDENT": "error:6"})
    assert result.returncode != 0
    assert result.stderr.count("RuntimeError: the last rank tripped") == 1
    assert "Connection" not in result.stderr
    summary = Run(runs.folder / "run").summary
    assert summary["status"] == "failed"
    assert "the last rank tripped" in summary["error"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("data.rot=x", "Unknown config key 'data.rot'"), ("data.root=nowhere", "does not exist")],
)
def test_a_mistake_gives_one_message(runs, mistake, message):
    result = torchrun(*runs.overrides("run", mistake), cwd=runs.folder)
    assert result.returncode != 0
    assert (result.stdout + result.stderr).count(message) == 1
    assert message in result.stderr.partition("Root Cause")[2]
    assert "finetune_app/" not in result.stderr
    assert not (runs.folder / "run").exists()


@pytest.mark.slow
def test_two_agents_sweep_both_fsdps_on_a_hybrid_mesh(runs):
    common = ("optim=sgd", "train.clip_norm=0.3", "augment.views=2")
    sweep = ("engine=fsdp1,fsdp2", "engine.sharding=hybrid", "tracker=wandb")
    command = torchrun_command(
        "--nnodes=2",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-id=test",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        TRAIN_PY,
        "--multirun",
    )
    # A plain loop sees the same views only where a phase's epochs are the run's.
    phases = "thaw.phases=[{thaw:[head],steps:8},{thaw:[layer3],steps:8}]"
    agents = [
        subprocess.Popen(
            [*command, *runs.overrides("sweep", *common, *sweep, phases, f"cache.dir=node{node}")],
            cwd=runs.folder,
            env=os.environ,
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(TIMEOUT) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()

    expected = reference_weights(runs.config("reference", *common, phases))
    for job, engine in enumerate(["fsdp1", "fsdp2"]):
        run = Run(runs.folder / "sweep" / str(job))
        assert (run.summary["engine"], run.summary["world_size"]) == (engine, 4)
        assert run.summary["validation"]["samples"] == 13
        assert_same_weights(run.final_weights(), expected, 1e-5)
        [tracked] = run.path.glob("wandb/offline-run-*")
        assert {r.run.run_group for r in offline_records(tracked) if r.HasField("run")} == {"sweep"}


def _hang_up_on(command, run):
    """Starts the command on a terminal, and closes that once it trains. Returns its status."""
    screen, terminal = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(
        command,
        cwd=run.path.parent,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=take_terminal,
        **streams,
    )
    try:
        events = run.path / "events.jsonl"
        while not (events.exists() and '"validation"' in events.read_text()):
            assert process.poll() is None
            if select.select([screen], [], [], 0.05)[0]:
                os.read(screen, 1 << 16)
        os.close(terminal)
        os.close(screen)
        return process.wait(TIMEOUT)
    finally:
        process.terminate()


@pytest.mark.parametrize(
    ("ranks", "nohup"),
    [(1, False), *(pytest.param(2, nohup, marks=pytest.mark.slow) for nohup in (False, True))],
)
def test_a_closed_terminal_saves_the_run(runs, ranks, nohup):
    """torchrun passes a hang-up on to its ranks even under nohup."""
    words = "thaw.phases=[{thaw:[all],steps:1000000}]", "tracker=wandb", "train.log_every_steps=1"
    launcher = [sys.executable]
    if ranks > 1:
        flags = "--nproc-per-node=2", f"--master-port={free_port()}"
        launcher = ["nohup", *torchrun_command(*flags)] if nohup else torchrun_command(*flags)
    run = Run(runs.folder / "run")
    status = _hang_up_on([*launcher, TRAIN_PY, *runs.overrides("run", *words)], run)
    assert ranks > 1 or status == 128 + signal.SIGHUP
    assert run.summary["status"] == "interrupted"
    assert run.checkpoints()[-1].name == f"step-{run.summary['steps']:09d}"
    [tracked] = run.path.glob("wandb/offline-run-*")
    assert offline_rows(tracked)[-1]["step"] == run.summary["steps"]


@pytest.mark.slow
def test_under_nohup_a_closed_terminal_does_not_stop_a_lone_process(runs):
    overrides = runs.overrides("run", "thaw.phases=[{thaw:[all],steps:100}]")
    run = Run(runs.folder / "run")
    assert _hang_up_on(["nohup", sys.executable, TRAIN_PY, *overrides], run) == 0
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 100)
