"""A device that behaves as a GPU does, for machines that have none.

It is torch's spare device type, backed by host memory, and CPU kernels compute its values. It
keeps CUDA's and NCCL's rules:

- an operation refuses to mix its tensors with CPU tensors, and a collective refuses CPU tensors;
- whatever would make the host wait for a GPU is counted, by line of source;
- it is always behind the host: an asynchronous copy ends only when the host waits for it.

It cannot show speed, races between streams, or what CUDA's own kernels round differently.

    device.cpp    memory, and the few operators that only describe it
    kernels.py    all other operators, and autocast
    timeline.py   copies, streams, events, and the count of waits
    group.py      collectives
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

NAME = "standin"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
_SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """Compile the library, once for each version of torch and of the source."""
    from torch.utils import cpp_extension

    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = _SOURCE.with_name("__pycache__") / f"device-{version}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            command = [COMPILER, "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", built]
            command += [f"-I{folder}" for folder in cpp_extension.include_paths()]
            command += [f"-L{folder}" for folder in cpp_extension.library_paths()]
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            built.replace(library)
    return library


def install():
    """Make the stand-in this process's GPU. That cannot be undone, so do it in a child."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend(NAME)

    from finetune_app.core import hardware, world
    from support.stand_in import group, kernels, timeline

    torch._register_device_module(NAME, timeline.DeviceModule)
    timeline.replace_native_streams()
    kernels.register()
    group.register()
    world._device_of_rank = hardware.inference_device = lambda *_: torch.device(NAME, 0)
