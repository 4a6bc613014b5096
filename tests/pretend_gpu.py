"""A pretend GPU. Real CPU kernels run, but storages carry a tag, and tagged tensors follow a GPU's rules.

It finds mixed devices and counts waits for the device. It cannot model NCCL, cuDNN or asynchronous copies.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount)
_tagged = set()
"""In older versions of torch, the garbage collector wipes the tag of a storage that Python does not hold."""


def tagged(x):
    return isinstance(x, Tensor) and getattr(_storage(x), "on_gpu", False)


def _storage(x):
    return torch.func.debug_unwrap(x).untyped_storage()  # vmap and grad wrap their tensors.


def tag(value, on_gpu=True):
    for x in tree_leaves(value):
        if isinstance(x, Tensor):
            _storage(x).on_gpu = on_gpu
            _tagged.add(_storage(x))
    return value


def _is_channels_last(x):
    return x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _is_avalanches_own_step():
    return sys._getframe(2).f_code.co_name == "_unpack_minibatch"


class Gpu:
    def __init__(self, kind="cuda", free_bytes=2**34):
        self.device, self.free_bytes, self.waits = torch.device(kind, 0), free_bytes, Counter()
        self.is_mps = kind == "mps"
        self.makes_on_device = False
        _tagged.clear()

    def sync(self, what):
        frame = sys._getframe()
        while frame and "cl_replay" not in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        self.waits[f"{what} in {frame.f_globals['__name__']}:{frame.f_lineno}" if frame else what] += 1

    def place(self, value, on_gpu):
        if on_gpu and self.is_mps and any(getattr(x, "dtype", 0) == torch.float64 for x in tree_leaves(value)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return tag(value, on_gpu)

    def trainer_flags(self):
        class Accelerator(CPUAccelerator):
            def setup_device(self, device):
                pass

        return {"accelerator": "auto", "strategy": SingleDeviceStrategy(self.device, Accelerator())}

    @contextmanager
    def active(self):
        backend = f"torch.{self.device.type}"
        stand_ins = {
            "torch.cuda.mem_get_info": lambda _: (self.free_bytes, self.free_bytes),
            "torch.cuda.get_device_name": lambda _: "Pretend",
            "torch.mps.recommended_max_memory": lambda: self.free_bytes,
            "torch.mps.driver_allocated_memory": lambda: 0,
            f"{backend}.get_rng_state": lambda _: None,
            f"{backend}.set_rng_state": lambda *_: None,
            f"{backend}.manual_seed": lambda _: None,
            "torch.cuda.stream": lambda _: nullcontext(),
            "torch.nn.RNNBase.flatten_parameters": lambda _: None,
        }
        with ExitStack() as patches:
            for name, stand_in in stand_ins.items():
                patches.enter_context(mock.patch(name, stand_in))
            with _Api(self), _Ops(self):
                yield self


class _Api(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        here = bool(args) and tagged(args[0])
        if name == "__get__" and here:
            answers = {"device": gpu.device, "is_cpu": False, f"is_{gpu.device.type}": True}
            if (field := getattr(func.__self__, "__name__", "")) in answers:
                return answers[field]
        if name in ("numpy", "__array__") and here:
            raise TypeError(f"can't convert {gpu.device} device type tensor to numpy")
        if name == "batch_norm" and here and gpu.is_mps and _is_channels_last(args[0]):
            raise RuntimeError("MPS may give wrong gradients for BatchNorm in the channels-last layout")
        if name in ("lstm", "gru") and here and not gpu.is_mps and torch.backends.cudnn.enabled:
            is_training = args[6]
            if torch.is_grad_enabled() and not is_training:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
        if name == "tolist" and here:
            gpu.sync("tolist")
        if name == "__deepcopy__":
            return tag(func(*args, **kwargs), here)
        if name in ("to", "cpu", "cuda"):
            x, copy = args[0], kwargs.pop("copy", False)
            layout = kwargs.pop("memory_format", torch.preserve_format)
            device, dtype, lazily, _ = torch._C._nn._parse_to(*(args[1:] if name == "to" else [name]), **kwargs)
            like = next((other for other in args[1:] if isinstance(other, Tensor)), None)
            there = tagged(like) if like is not None else here if device is None else device.type != "cpu"
            if here != there and lazily and gpu.is_mps and not _is_avalanches_own_step():
                raise RuntimeError("MPS may read a copy that does not block after its source is freed")
            if here != there and not lazily:
                gpu.sync("to device" if there else "to host")
            return gpu.place(x.to(dtype or x.dtype, copy=copy or here != there, memory_format=layout), there)
        if kwargs.get("device") is not None and name not in ("_parse_to", "device"):
            there = torch.device(kwargs["device"]).type != "cpu"
            if there and kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if there and name in ("tensor", "as_tensor"):
                gpu.sync("to device")
            result = func(*args, **{**kwargs, "device": "cpu"})
            return gpu.place(result.clone() if name == "as_tensor" and here != there else result, there)
        if name in ("one_hot", "backward"):  # They make tensors in C++, on their input's device.
            with mock.patch.object(gpu, "makes_on_device", here):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class _Ops(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            gpu, kwargs, op = self.gpu, kwargs or {}, func.overloadpacket
            leaves = tree_leaves((args, kwargs))
            tensors = [x for x in leaves if isinstance(x, Tensor)]
            if gpu.makes_on_device and not tensors:
                return tag(func(*args, **kwargs))
            if not any(map(tagged, tensors)) or op is aten.set_:
                return func(*args, **kwargs)
            host = [x for x in tensors if not tagged(x) and x.ndim and x.numel()]
            if op is aten.copy_:
                if tagged(args[0]) != tagged(args[1]) and args[1].ndim:
                    gpu.sync("copy_")
                return func(*args, **kwargs)
            if op in INDEXING and tagged(args[0]):
                indices = [i for i in args[1] if i is not None]
                if any(not tagged(i) or i.dtype == torch.bool for i in indices):
                    gpu.sync("index by a host tensor, a list or a mask")
                host = [x for x in host if not any(x is i for i in indices)]
            if host or (func._schema.is_mutable and not tagged(tensors[0])):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {func} got {gpu.device} and cpu"
                )
            if any(isinstance(x, torch.Generator) for x in leaves):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if op in WAITING:
                gpu.sync(op.__name__)
            result = func(*args, **kwargs)
            return result if func._schema.is_mutable else gpu.place(result, True)
