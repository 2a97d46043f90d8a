"""What `srun`, `mpirun` and submitit tell each task that they start. torchrun needs none of it."""

import os
import re
import zlib
from dataclasses import dataclass

from finetune_app.core.errors import UserError

# Each launcher's variables for a task's number and for the number of tasks. The first that is set
# counts, as mpirun and submitit may themselves run inside a Slurm step. SLURM_NTASKS would not do:
# a batch script has it too, and its commands run alone.
_VARIABLES = (
    ("SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_TASKS_ON_THIS_NODE = ("SUBMITIT_LOCAL_NTASKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Together these tell two jobs on one node apart.
_JOB_IDS = ("SUBMITIT_LOCAL_JOB_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


@dataclass(frozen=True)
class LaunchedTask:
    """One of several processes that were started together, and that train one run."""

    number: int
    count: int

    @property
    def job(self) -> str:
        return "/".join(os.environ.get(name, "") for name in _JOB_IDS)

    def meeting_point(self) -> dict[str, str]:
        """Where task 0 listens, under the names that torch reads. The user's own come first."""
        port = _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]
        return {
            "MASTER_ADDR": os.environ.get("MASTER_ADDR") or self._first_node(),
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
        }

    def _first_node(self) -> str:
        if any(os.environ.get(name) == str(self.count) for name in _TASKS_ON_THIS_NODE):
            return "127.0.0.1"
        # Under mpirun, the step is only that of its daemons on the other nodes.
        is_step = os.environ.get("SLURM_STEP_NUM_TASKS") == str(self.count)
        nodes = os.environ.get("SLURM_STEP_NODELIST" if is_step else "SLURM_JOB_NODELIST")
        if not nodes:
            raise UserError(
                f"These {self.count} tasks train one run, and must know where the first one is. "
                "Set MASTER_ADDR to its node, as in: mpirun -x MASTER_ADDR=node1"
            )
        # The first of gpu[07-09,12],login1 is gpu07.
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def launched_task() -> LaunchedTask | None:
    """None for a process that is alone, and for a rank of torchrun."""
    is_shell = "SLURM_PTY_PORT" in os.environ  # of `srun --pty`, whose other tasks do nothing
    if "RANK" in os.environ:
        return None
    for number, count in _VARIABLES:
        if count in os.environ and not (is_shell and count.startswith("SLURM")):
            task = LaunchedTask(int(os.environ[number]), int(os.environ[count]))
            return task if task.count > 1 else None
    return None


def speaks_for_all() -> bool:
    """Whether this process prints what every process would, before they have joined."""
    task = launched_task()
    return task.number == 0 if task else os.environ.get("LOCAL_RANK", "0") == "0"


def restore_gpus(visible: str | None) -> None:
    """Give a job of submitit_local the CUDA_VISIBLE_DEVICES of the command that started it.

    submitit hides all GPUs, or for `gpus_per_node=N` shows the machine's first N, whoever has them.
    """
    if os.environ.get("SUBMITIT_EXECUTOR") != "local":
        return
    granted = os.environ.pop("CUDA_VISIBLE_DEVICES", "")
    if visible is None:
        visible = granted or None
    elif granted:
        visible = ",".join(visible.split(",")[: granted.count(",") + 1])
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
