"""All the techniques, in the order in which they are priced, applied and printed."""

import pkgutil

from snugfit.nn.techniques.strategy import Kind, Strategy, Technique

_HOMES = (  # each as "module:Class" in this package
    "micro_batches:MicroBatches",
    "tiling:CachedGradients",
    "tiling:RowTiling",
    "tiling:TokenTiling",
    "chunked_loss:ChunkedLoss",
    "checkpointing:Checkpointing",
    "checkpointing:SelectiveCheckpointing",  # of other blocks
    "allocator:AllocatorControl",
    "activation_offload:ActivationOffload",  # which may take the inputs that checkpointing keeps
    "weight_streaming:WeightStreaming",  # on an accelerator, it takes gradients and state along
    "gradient_offload:GradientOffload",
    "state_offload:StateOffload",
    "sliced_update:SlicedUpdate",
)
TECHNIQUES: tuple[Kind, ...] = tuple(pkgutil.resolve_name(f"{__package__}.{x}") for x in _HOMES)


def in_order(strategy: Strategy) -> list[Technique]:
    return sorted(strategy.techniques, key=lambda each: TECHNIQUES.index(type(each)))
