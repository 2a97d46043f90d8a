"""What NCCL is to a GPU: collectives that take the stand-in's tensors, and no others."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from support.stand_in import NAME
from support.stand_in.timeline import is_on_device, on_host


def _views(tensors):
    if not all(map(is_on_device, tensors)):
        raise RuntimeError("No backend type associated with device type cpu")
    return [on_host(tensor) for tensor in tensors]


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class Group(dist.ProcessGroup):
    """Gloo carries the values."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _reduce(self, view, options):
        operation = options.reduceOp if options else dist.ReduceOp.SUM
        averages = operation == dist.ReduceOp.AVG
        self._gloo.allreduce([view], dist.ReduceOp.SUM if averages else operation).wait()
        return view.div_(self.size()) if averages else view

    def allreduce(self, tensors, options=None):
        for view in _views(tensors):
            self._reduce(view, options)
        return _done(tensors)

    def broadcast(self, tensors, options):
        self._gloo.broadcast(_views(tensors), options).wait()
        return _done(tensors)

    def allgather(self, outputs, inputs, _options=None):
        (own,) = _views(inputs)
        self._gloo.allgather([_views(outputs[0])], [own.clone()]).wait()
        return _done(outputs[0])

    def all_gather_single(self, output, own, _options=None):
        return self.allgather([output.view(self.size(), *own.shape).unbind()], [own])

    def reduce_scatter_single(self, output, whole, options=None):
        own, summands = _views([output, whole])
        own.copy_(self._reduce(summands.clone(), options).chunk(self.size())[self.rank()])
        return _done([output])

    # Their names in older versions of torch.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single


def register():
    dist.Backend.register_backend(NAME, Group, devices=[NAME])
