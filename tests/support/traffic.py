"""The bytes that a rank's training steps receive, as Linux counts them on its TCP connections."""

import os
import socket
import stat
import struct
from contextlib import suppress

from torch.optim.optimizer import register_optimizer_step_post_hook

from finetune_app.run.train import run_training

_RECEIVED = struct.Struct("128xQ")  # within the kernel's tcp_info


def bytes_received():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # closed since, or not TCP
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(
                        socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size
                    )
                total += _RECEIVED.unpack(info)[0]
    return total


def last_step_bytes(world, config):
    """Over all ranks, from the end of the last step but one to the end of the last."""
    marks = []

    def mark(optimizer, *_):
        if len(optimizer.param_groups) > 1:  # not the check of the optimizer on a toy
            world.barrier()
            marks.append(bytes_received())
            world.barrier()

    with register_optimizer_step_post_hook(mark):
        run_training(config, world)
    return sum(world.gather(marks[-1] - marks[-2]))
