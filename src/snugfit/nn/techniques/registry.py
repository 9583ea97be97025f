"""All the techniques, in the order in which they are priced, applied and printed."""

from snugfit.nn.techniques.activation_offload import ActivationOffload
from snugfit.nn.techniques.allocator import AllocatorControl
from snugfit.nn.techniques.checkpointing import Checkpointing, SelectiveCheckpointing
from snugfit.nn.techniques.chunked_loss import ChunkedLoss
from snugfit.nn.techniques.gradient_offload import GradientOffload
from snugfit.nn.techniques.micro_batches import MicroBatches
from snugfit.nn.techniques.sliced_update import SlicedUpdate
from snugfit.nn.techniques.state_offload import StateOffload
from snugfit.nn.techniques.strategy import Kind, Strategy, Technique
from snugfit.nn.techniques.tiling import CachedGradients, RowTiling, TokenTiling
from snugfit.nn.techniques.weight_streaming import WeightStreaming

TECHNIQUES: tuple[Kind, ...] = (
    MicroBatches,
    CachedGradients,
    RowTiling,
    TokenTiling,
    ChunkedLoss,
    Checkpointing,
    SelectiveCheckpointing,  # of other blocks
    AllocatorControl,
    ActivationOffload,  # which may take the inputs that checkpointing keeps
    WeightStreaming,  # on an accelerator, it takes gradients and state along
    GradientOffload,
    StateOffload,
    SlicedUpdate,
)


def in_order(strategy: Strategy) -> list[Technique]:
    return sorted(strategy.techniques, key=lambda each: TECHNIQUES.index(type(each)))
