"""Tasks of srun, mpirun and submitit, and the file systems of clusters."""

import errno
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from support.ranks import CONTEXT, TIMEOUT, free_port
from support.runs import TRAIN_PY, Run, _run_entry, assert_same_weights, torchrun

from finetune_app.core import hardware, launchers
from finetune_app.core import world as world_module
from finetune_app.core.errors import UserError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def _slurm(task, count, port):
    step = {"PROCID": task, "STEP_NUM_TASKS": count, "NTASKS": count, "STEP_NODELIST": "127.0.0.1"}
    variables = {f"SLURM_{name}": str(value) for name, value in step.items()}
    return variables | LOOPBACK | {"MASTER_PORT": str(port)}


def _srun(runs, *words_by_task):
    port = free_port()
    log = runs.folder / "output.txt"
    tasks = []
    for number, words in enumerate(words_by_task):
        environment = os.environ | _slurm(number, len(words_by_task), port)
        tasks.append(CONTEXT.Process(target=_run_entry, args=(environment, words, log, None)))
        tasks[-1].start()
    for task in tasks:
        task.join(TIMEOUT)
    return [task.exitcode for task in tasks]


def test_the_tasks_of_srun_train_one_run(runs, two_ranks):
    assert _srun(runs, *[runs.overrides("run")] * 2) == [0, 0], runs.output
    expected = runs.train("ranks", on=two_ranks).final_weights()
    assert_same_weights(Run(runs.folder / "run").final_weights(), expected)


def test_tasks_that_were_meant_as_separate_runs_are_refused(runs):
    assert _srun(runs, runs.overrides("run"), runs.overrides("run", "seed=1")) == [1, 1]
    assert runs.output.count("they differ in seed") == 1
    assert not (runs.folder / "run").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")
def test_mpirun_gives_the_weights_of_torchrun(runs):
    on_loopback = ["--mca", "oob_tcp_if_include", "lo", "--host", "localhost:2"]
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", *on_loopback, "-n", "2"]
    words = [*mpirun, sys.executable, TRAIN_PY, *runs.overrides("mpi")]
    done = subprocess.run(
        words, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stderr
    assert torchrun(*runs.overrides("torchrun"), cwd=runs.folder).returncode == 0
    run = Run(runs.folder / "mpi")
    assert run.events("start")[0]["world_size"] == 2
    assert_same_weights(run.final_weights(), Run(runs.folder / "torchrun").final_weights())


def _join_from(place, environment, pipe):
    """The GPUs and the nodes are made up. The meeting is real."""
    node, gpus, cores = place
    os.environ.update(environment)
    with (
        mock.patch("socket.gethostname", return_value=node),
        mock.patch("os.sched_getaffinity", return_value=cores),
        mock.patch("joblib.cpu_count", return_value=len(cores)),
        mock.patch("torch.cuda.get_device_properties", lambda i: SimpleNamespace(uuid=gpus[i])),
        mock.patch("torch.cuda.set_device"),
        mock.patch.multiple(
            world_module,
            usable_gpus=lambda: len(gpus),
            require_kernels=lambda: None,
            _connected=lambda world: world,
        ),
    ):
        world = world_module.join_world()
        cores = hardware.cores_per_rank(world)
        pipe.send((world.rank, world.local_rank, gpus[world.device.index], cores))
        pipe.recv()  # task 0 holds the store


def test_each_task_gets_its_own_gpu_and_a_nodes_ranks_are_consecutive():
    shared = ("a", ["a0", "a1"], [0, 1, 2, 3])
    places = [shared, ("b", ["b0"], [0, 1, 2]), shared, ("b", ["b1"], [3, 4, 5])]
    port = free_port()
    pipes = []
    for number, place in enumerate(places):
        ours, theirs = CONTEXT.Pipe()
        arguments = place, _slurm(number, len(places), port), theirs
        CONTEXT.Process(target=_join_from, args=arguments, daemon=True).start()
        pipes.append(ours)
    joined = [pipe.recv() for pipe in pipes if pipe.poll(TIMEOUT)]
    for pipe in pipes:
        pipe.send(None)
    assert joined == [(0, 0, "a0", 2), (2, 0, "b0", 3), (1, 1, "a1", 2), (3, 1, "b1", 3)]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"},  # the batch script itself
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "9"},  # srun torchrun
    ],
)
def test_a_process_waits_for_no_tasks_that_were_not_started(variables):
    with mock.patch.dict(os.environ, variables):
        assert launchers.launched_task() is None


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],login1", "gpu07"), ("a1,a2", "a1"), ("r[1,2]n[03-04].x", "r1n03.x")],
)
def test_the_tasks_meet_on_the_first_node_at_a_port_of_their_job(nodes, first):
    def meeting_point(job):
        step = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": nodes}
        with mock.patch.dict(os.environ, step | {"SLURM_JOB_ID": job}):
            return launchers.launched_task().meeting_point()

    assert meeting_point("7")["MASTER_ADDR"] == first
    assert meeting_point("7") == meeting_point("7") != meeting_point("8")


def test_mpirun_over_several_nodes_asks_for_the_first():
    sizes = {"RANK": "0", "SIZE": "4", "LOCAL_SIZE": "2"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()}
    with mock.patch.dict(os.environ, variables), pytest.raises(UserError, match="MASTER_ADDR"):
        launchers.launched_task().meeting_point()


@pytest.mark.parametrize(
    ("commands", "granted", "jobs"),
    [(None, "", None), ("2,5", "", "2,5"), ("2,5", "0", "2"), (None, "0,1", "0,1"), ("", "", "")],
)
def test_a_job_of_submitit_sees_the_gpus_of_its_command(commands, granted, jobs):
    submitit = {"SUBMITIT_EXECUTOR": "local", "CUDA_VISIBLE_DEVICES": granted}
    with mock.patch.dict(os.environ, submitit):
        launchers.restore_gpus(commands)
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == jobs


def test_jobs_side_by_side_spread_over_the_gpus():
    with (
        mock.patch("torch.cuda.set_device"),
        mock.patch.multiple(world_module, usable_gpus=lambda: 2, require_kernels=lambda: None),
    ):
        devices = [world_module.join_world(job).device for job in range(3)]
    assert devices == [torch.device("cuda", index) for index in (0, 1, 0)]


def test_slurm_jobs_ask_for_a_gpu_and_a_day_unless_told_otherwise(runs):
    words = "--cfg", "hydra", "hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=2"
    assert runs.launch("sweep", *words, bare=True) == [0], runs.output
    launcher = yaml.safe_load(runs.output)["hydra"]["launcher"]
    assert [launcher[key] for key in ("gpus_per_node", "timeout_min", "cpus_per_task")] == [
        1,
        1440,
        2,
    ]


def test_a_file_system_without_locks_trains(runs, capsys):
    refusal = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    run = runs.train("run", "run.max_steps=1", patches=[("fcntl.flock", refusal)])
    assert run.summary["status"] == "finished"
    assert capsys.readouterr().out.count("has no locks") == 1


@pytest.mark.parametrize("home", ["file", "/proc/nobody"])
def test_an_unwritable_home_names_the_key_of_the_cache(runs, home):
    (runs.folder / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write the cache.*cache\.dir"):
        runs.train("run", f"cache.dir={runs.folder / home}/.cache/finetune-app")
