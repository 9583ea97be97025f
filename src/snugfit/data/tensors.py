"""Arrays that are on a GPU already, taken through DLPack. PyTorch is loaded only for those."""

import sys
import threading
from importlib.util import find_spec
from typing import Any

from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job

LIBRARY_BYTES = 1200 * MB  # PyTorch, Triton and the driver. Builds differ, so it has room to spare
_ON_A_GPU = (2, 10, 13)  # DLPack's codes for CUDA, ROCm and CUDA's managed memory
_copying = threading.Lock()


def is_on_a_gpu(array: Any) -> bool:
    """Arrays that NumPy can copy from there, such as JAX's, are left to it, and need no PyTorch."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    if hasattr(array, "__array__") and not libraries & {"torch", "cupy"}:
        return False
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _ON_A_GPU


def as_tensor(X: Any, job: Job) -> Any:
    """PyTorch's view of the same memory."""
    job.budget.require(LIBRARY_BYTES * ("torch" not in sys.modules), "PyTorch, to read X")
    tensor = _shared(X)
    if tensor.ndim != 2:
        raise InputError(f"X has {tensor.ndim} dimensions, and needs two: rows and columns.")
    return tensor


def on_the_host(tensor: Any) -> Array:
    with _copying:  # PyTorch first copies a strided tensor on the GPU, where its room is not ours
        tensor = tensor.cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def off_the_gpu(array: Any) -> Any:
    """A NumPy copy of an array that is on a GPU. Any other is returned as it is."""
    return on_the_host(_shared(array)) if is_on_a_gpu(array) else array


def _shared(array: Any) -> Any:
    if not find_spec("torch"):
        raise InputError("An array on a GPU needs PyTorch. Install it: pip install 'snugfit[gpu]'.")
    import torch.utils.dlpack

    try:
        is_own = isinstance(array, torch.Tensor) and array.layout == torch.strided
        tensor = array.detach() if is_own else torch.utils.dlpack.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        raise InputError(
            f"An array on a GPU cannot be shared through DLPack: {error}. It must be dense. "
            "Pass a sparse one as a SciPy matrix."
        ) from None
    if tensor.is_cuda:  # only that stream is ordered after the array's maker, and we read on others
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
