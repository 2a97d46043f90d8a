import gc
import os

import pytest

# Set before wandb is imported, here or in a child: no test may reach beyond this machine.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ.update(
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    NETRC=os.devnull,
    PYTHONPATH=os.pathsep.join(
        filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
    ),
)
# Exact comparisons need the CPU. test_gpu.py hands the GPUs to its own child processes.
os.environ["TEST_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A gloo thread that wakes would preempt the one whose lock it needs, and then spin. With more
# ranks than cores, that doubles the cost of a collective. Children inherit the policy.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

gc.disable()  # until the tests are collected: what imports make is no garbage

from hypothesis import settings  # noqa: E402
from support.photos import make_photos  # noqa: E402
from support.ranks import Ranks  # noqa: E402
from support.runs import Runs  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(home / name.lower())


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """48 training and 13 validation images in three classes. Tests must not change them."""
    root = tmp_path_factory.mktemp("photos")
    make_photos(root / "train", {"blue": 20, "green": 16, "red": 12}, seed=0)
    make_photos(root / "val", {"blue": 5, "green": 4, "red": 4}, seed=1)
    return root


@pytest.fixture
def runs(tmp_path, photos):
    return Runs(tmp_path, photos)


@pytest.fixture
def train(tmp_path):
    """Trains a run from these overrides alone, where `runs` brings a model and photos."""
    from support.configs import quickly_composed
    from support.runs import Run, train_here

    from finetune_app.core.world import World

    def run(name, *words, on=None):
        places = f"run.dir={tmp_path / name}", f"cache.dir={tmp_path / 'cache'}"
        fixed = "tracker=none", "precision=fp32", "data.group_look_alikes=false"
        config = quickly_composed([*words, *places, *fixed])
        if on:
            on.call(train_here, config)
        else:
            train_here(World(), config)
        return Run(tmp_path / name)

    return run


@pytest.fixture(scope="session")
def _pools(tmp_path_factory):
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size, tmp_path_factory.mktemp("ranks")))
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def two_ranks(_pools):
    return _pools(2)


@pytest.fixture
def three_ranks(_pools):
    return _pools(3)
