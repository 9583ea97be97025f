"""An accelerator with memory of its own. Importing this registers it as "sim", for good.

The CPU's kernels do the work, through private parts of PyTorch 2.13. `memory` counts live bytes,
without a kernel's temporaries, and raises `torch.OutOfMemoryError` past its capacity. Mixing
devices raises too. Its streams do nothing, and it has no convolutions or autocast.
"""

import contextlib
import weakref
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

memory = SimpleNamespace(capacity=10**12, fraction=1.0, live=0, peak=0)


class _Module(_DummyBackendModule):
    """What `torch.sim` has of `torch.cuda`."""

    Stream, current_stream = (staticmethod(lambda *_: torch.cpu.Stream()) for _ in range(2))
    stream = staticmethod(lambda _: contextlib.nullcontext())
    synchronize = empty_cache = set_device = set_rng_state = staticmethod(lambda *_: None)
    get_rng_state = staticmethod(lambda *_: torch.empty(0))  # it draws from the CPU's generator
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    memory_allocated = memory_reserved = staticmethod(lambda *_: memory.live)
    max_memory_allocated = max_memory_reserved = staticmethod(lambda *_: memory.peak)
    mem_get_info = staticmethod(lambda *_: (memory.capacity - memory.live, memory.capacity))
    get_per_process_memory_fraction = staticmethod(lambda *_: memory.fraction)
    set_per_process_memory_fraction = staticmethod(lambda to, _: setattr(memory, "fraction", to))


_setup_privateuseone_for_python_backend("sim", _Module())
torch.accelerator.empty_cache = _Module.empty_cache  # or it would ask for an allocator in C++
DEVICE, aten, _CPU = torch.device("sim:0"), torch.ops.aten, torch.DispatchKey.CPU
_set = partial(aten.set_.source_Storage_storage_offset.redispatch, torch.DispatchKeySet(_CPU))


def _allocate(host):
    if memory.live + (size := host.nbytes()) > memory.capacity * memory.fraction:
        raise torch.OutOfMemoryError(f"No room for {size} bytes: {vars(memory)}")
    memory.live, memory.peak = memory.live + size, max(memory.peak, memory.live + size)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, size)
    storage.host, storage.cpu, storage.clone = host, host.clone, lambda: _allocate(host.clone())
    weakref.finalize(storage, lambda: setattr(memory, "live", memory.live - size))
    return storage


def _point(tensor, storage, like):
    return _set(tensor, storage, like.storage_offset(), like.shape, like.stride())


def _run(op, *args, **kwargs):
    originals, storages = {}, {}

    def to_host(tensor):
        twin, storage = tensor, tensor.untyped_storage()
        if not tensor.is_cpu:
            twin = _point(torch.empty(0, dtype=tensor.dtype), storage.host, tensor)
            storages[storage.host, storage.nbytes()] = storage
        elif tensor.ndim and op not in (aten.copy_.default, aten.index.Tensor):
            raise RuntimeError(f"Expected all tensors on the same device, but {op} got the CPU's.")
        originals[twin] = tensor
        return twin

    def to_device(twin):
        if (tensor := originals.get(twin)) is None:
            tensor = torch._C._acc.create_empty_tensor((0,), twin.dtype)
        elif tensor.is_cpu:
            return tensor
        key = (host := twin.untyped_storage()), host.nbytes()
        return _point(tensor, storages[key] if key in storages else _allocate(host), twin)

    with torch._C.DisableTorchFunction():  # a real kernel is out of Python's sight
        args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        return tree_map_only(torch.Tensor, to_device, op(*args, **kwargs))


def _set_storage(tensor, storage):
    return _set(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.copy_.default,
    aten.mse_loss.default,
):
    _kernels.impl(_op, partial(_run, _op), "PrivateUse1")
_kernels.impl(aten.set_.source_Storage_storage_offset, _set, "PrivateUse1")
_kernels.impl(aten.set_.source_Storage, _set_storage, "PrivateUse1")

# An error that leaves a hook of autograd would abort, since this device's guard is Python code too.
# So the operator that wanted the saved tensor fails in its place, and `backward` raises the error.
_errors, _backward = [], torch.autograd.backward


class _SavedTensorsHooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, pack, unpack):
        def unpack_or_note(packed):
            try:
                return unpack(packed)
            except Exception as error:
                _errors.append(error)
                return torch.empty(1, 0)

        super().__init__(pack, unpack_or_note)


def _backward_or_first_error(*args, **kwargs):
    try:
        _backward(*args, **kwargs)
    finally:
        if _errors:
            del _errors[1:]
            raise _errors.pop()


torch.autograd.graph.saved_tensors_hooks = _SavedTensorsHooks
torch.autograd.backward = _backward_or_first_error
