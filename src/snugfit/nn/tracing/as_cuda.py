"""Making a pass on the CPU allocate what it would on a CUDA GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.nn.internals import active_fake_mode, tree_map_only

# Autocast runs these in float32 on a GPU, and leaves them alone on a CPU.
_ONLY_ON_CUDA = """__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod
cumsum dist erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm
normalize pdist pow reciprocal renorm rsqrt sinh softmax softmin softplus square sum tan"""
_ONLY_ON_THE_CPU = "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d pad"
_IN_FLOAT32, _AS_GIVEN = (frozenset(each.split()) for each in (_ONLY_ON_CUDA, _ONLY_ON_THE_CPU))


class AsCuda(TorchFunctionMode):
    """A GPU's attention saves no dropout mask, and its dropout saves one byte for each value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention:
            args, kwargs = (args[:4] + (0.0,) * bool(args[4:]) + args[5:]), dict(kwargs)
            kwargs.pop("dropout_p", None)
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if torch.is_autocast_enabled("cpu"):
            if name in _IN_FLOAT32 and not kwargs.get("dtype"):
                args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
            elif name in _AS_GIVEN and active_fake_mode():  # a CPU lacks some of these kernels
                with torch.autocast("cpu", enabled=False):
                    return func(*args, **kwargs)
        return func(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
