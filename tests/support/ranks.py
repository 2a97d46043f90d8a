"""Real ranks that stay up between tests, since starting a process group takes seconds."""

import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

# Forked from a server that has done the slow imports, and nothing else.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preload"])
TIMEOUT = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(size):
    """What torchrun would set for each rank."""
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _serve(environment, folder, pipe, prepare):
    import torch

    from finetune_app.core.world import join_world

    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    world = join_world()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(world, *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class RankFailure(Exception):
    pass


class Ranks:
    def __init__(self, size, folder, prepare=None, context=CONTEXT):
        self.size, self._folder, self._prepare, self._context = size, folder, prepare, context
        self._processes, self._pipes = [], []

    def call(self, function, *arguments):
        """Each rank's result of `function(world, *arguments)`."""
        if not self._processes:
            for environment in rank_environments(self.size):
                ours, theirs = self._context.Pipe()
                serving = environment, self._folder, theirs, self._prepare
                process = self._context.Process(target=_serve, args=serving)
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(pending, TIMEOUT)
                assert ready, "the ranks hang"
                succeeded, results[ready[0]] = ready[0].recv()
                if not succeeded:
                    raise RankFailure(results[ready[0]])
        except BaseException:
            self.stop()  # the ranks may be out of step
            raise
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
