"""Runs CUDA's paths on a CPU, and notes what a GPU would object to.

Each storage is labelled as host or device memory; the device is spelt cpu:1. DeepSpeed is told that the device has
streams, and `order` lists what each is given. It cannot see branches on `device.type`. Every event counts as
complete, so stage 3 never has to hold back a host that runs ahead of its collectives.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.operators import call_seeing_inside
from trainyard_plugins.base import batch
from trainyard_plugins.base.mesh import Axis, build_mesh
from trainyard_plugins.training import trainer

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
PLAIN = torch._C.TensorBase
FACTORIES = ("arange", "empty", "from_numpy", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")
# Their result, or its size, has to reach the host.
WAITING_OPS = ("_local_scalar_dense", "bincount", "equal", "is_nonzero", "masked_select", "nonzero", "_unique2")


def label_of(tensor):
    """None for a tensor that C++ made out of nothing."""
    return getattr(tensor.untyped_storage(), "label", None)


def labelled(tensor, device):
    tensor.untyped_storage().label = device
    return tensor


def is_on_device(tensor):
    return not tensor.is_meta and label_of(tensor) is DEVICE


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.errors = Counter(), Counter()
        self.stream, self.order = "compute", []  # (stream, what, event)

    def note(self, table, what):
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename and f.filename != __file__]
        table[f"{what} in {frames[-1].name}, {frames[-1].filename.rpartition('/')[2]}:{frames[-1].lineno}"] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]
        reads_device = any(map(is_on_device, tensors))
        reads_host = any(label_of(tensor) is HOST and tensor.ndim for tensor in tensors)
        if op.namespace == "c10d":
            self.order.append((self.stream, "message", None))
        if op.namespace == "c10d" and reads_host and name != "barrier":
            self.note(self.errors, f"a host tensor in {name}")
        elif name == "copy_":
            if label_of(args[0]) is DEVICE and label_of(args[1]) is HOST:
                self.order.append((self.stream, "upload", None))
            if {label_of(args[0]), label_of(args[1])} == {DEVICE, HOST} and not any(args[2:]):
                self.note(self.waits, "a blocking copy_")
        elif reads_device and reads_host and op.namespace == "aten":
            is_index = name in ("index", "index_put_") and is_on_device(args[0])  # torch copies the indices over
            self.note(self.waits if is_index else self.errors, f"host and device tensors in {name}")
        has_unknown_size = op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
        if reads_device and (name in WAITING_OPS or has_unknown_size):
            self.note(self.waits, name)
        result = call_seeing_inside(self, op, args, kwargs)
        label = DEVICE if reads_device or kwargs.get("device") == DEVICE else HOST if reads_host else None
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta and label and label_of(leaf) is None:
                labelled(leaf, label)
        return result

    def make(self, factory, *args, **kwargs):
        kwargs.pop("pin_memory", None)
        device = DEVICE if torch.device(kwargs.get("device") or HOST) == DEVICE else HOST
        if device is DEVICE and factory.__name__ == "tensor":
            self.note(self.waits, "a tensor made from Python's numbers")
        return labelled(factory(*args, **kwargs), device)

    def to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type != "cpu" or (device == DEVICE) == is_on_device(tensor):
            is_meta = device is not None and device.type == "meta"
            return PLAIN.to(tensor, *([device] if is_meta else []), dtype or tensor.dtype, copy=copy)
        is_pageable = device == DEVICE and tensor.dtype in (torch.int32, torch.int64) and not hasattr(tensor, "pinned")
        if tensor.numel() and (is_pageable or not non_blocking):
            self.note(self.waits, "a blocking copy")
        return labelled(PLAIN.to(tensor, dtype or tensor.dtype, copy=True), DEVICE if device == DEVICE else HOST)

    def read(self, method, table, tensor, **options):
        if is_on_device(tensor):
            self.note(table, method)
        return getattr(PLAIN, method)(tensor, **options)


class HostAxis(Axis):
    """On a GPU this is a group over gloo, which is for the host's tensors alone."""

    def sum_(self, tensor):
        assert not is_on_device(tensor)
        with _disable_current_modes():
            return super().sum_(tensor)

    def gather(self, value):
        with _disable_current_modes():
            return super().gather(value)


def _mesh_on_device(*arguments):
    mesh = build_mesh(*arguments)
    on_host = {name: HostAxis(**vars(getattr(mesh, name))) for name in ("host", "host_world", "host_data")}
    return replace(mesh, device=DEVICE, **on_host)


def _pinned(tensor, device):
    tensor.pinned = True
    return tensor


@contextmanager
def pretend_gpu():
    gpu, accelerator = PretendGpu(), get_accelerator()

    class Stream:
        """It is an event too."""

        def __init__(self, *args, **kwargs):
            self.query, self.elapsed_time = lambda: True, lambda other: 1.0
            self.wait_stream = self.wait = lambda *_: None

        def record(self, *_):
            gpu.order.append((gpu.stream, "record", self))

        def wait_event(self, event):
            gpu.order.append((self, "wait", event))

        def synchronize(self, *_):
            gpu.note(gpu.waits, "synchronize")

    names = ("current_device_name", "current_device", "device_name")
    habits = ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure")
    replacements = {
        torch: {name: partial(gpu.make, getattr(torch, name)) for name in FACTORIES},
        torch.cuda: {"get_device_capability": lambda *_: (9, 0)},
        torch.Tensor: {
            "to": lambda *args, **kwargs: gpu.to(*args, **kwargs),
            "cpu": lambda tensor: gpu.to(tensor, HOST),
            "tolist": lambda tensor: gpu.read("tolist", gpu.waits, tensor),
            "numpy": lambda tensor, **options: gpu.read("numpy", gpu.errors, tensor, **options),
            "record_stream": lambda *_: None,
            "is_cuda": property(is_on_device),
            "device": property(lambda tensor: DEVICE if is_on_device(tensor) else PLAIN.device.__get__(tensor)),
        },
        type(accelerator): {"Stream": Stream, "Event": Stream},
        accelerator: {
            **dict.fromkeys(names, lambda *_: str(DEVICE)),
            **dict.fromkeys(habits, lambda: False),
            **dict.fromkeys(("current_stream", "default_stream"), Stream),
            "stream": lambda stream: mock.patch.object(gpu, "stream", stream or gpu.stream),
            "synchronize": Stream().synchronize,
            "on_accelerator": is_on_device,
        },
        batch: {"pinned": _pinned},
        trainer: {"build_mesh": _mesh_on_device},
    }
    with ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        yield stack.enter_context(gpu)
