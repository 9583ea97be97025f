"""`snugfit estimate`."""

import dataclasses
import json
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from snugfit.cli.options import Json
from snugfit.errors import InputError
from snugfit.memory.limits import Limit

Device = StrEnum("Device", ["cpu", "cuda"])
Dtype = StrEnum("Dtype", ["float32", "bfloat16", "float16"])
OptimizerName = StrEnum("OptimizerName", ["adamw", "adafactor", "sgd"])


def estimate(
    model: Annotated[str, Argument(help="A Hugging Face model's name, folder or config.json.")],
    batch: Annotated[
        int, Option(metavar="N", min=1, help="The number of sequences in a batch.")
    ] = 8,
    seq: Annotated[
        int, Option(metavar="N", min=2, help="The number of tokens in each sequence.")
    ] = 512,
    memory_limit: Annotated[
        str,
        Option(
            metavar="SIZE",
            help="The memory that the step must fit in, such as 24GB: that of the process on a "
            "CPU, or that of the whole GPU with --device cuda.",
        ),
    ] = "auto",
    device: Annotated[
        Device, Option(help="The device to estimate for. This machine need not have it.")
    ] = Device.cpu,
    dtype: Annotated[
        Dtype | None,
        Option(help="The number type of the weights. Default: the one in the model's config."),
    ] = None,
    optimizer: Annotated[
        OptimizerName, Option(help="The optimizer to estimate for, with its default settings.")
    ] = OptimizerName.adamw,
    as_json: Json = False,
) -> None:
    """Predict a training step's memory from a config alone, and say which plan would fit."""
    limit = Limit.parse(memory_limit)
    if device == Device.cuda and limit.above is not None:
        raise InputError("Give the GPU's memory as a size, such as --memory-limit 24GB.")
    try:
        import torch
    except ModuleNotFoundError:
        raise InputError("This needs PyTorch. Install it: pip install 'snugfit[torch]'") from None
    from snugfit.nn.sizing import size_step
    from snugfit.nn.training.hugging_face import outline_of, own_loss
    from snugfit.nn.training.training import Training

    outline, inputs = outline_of(model, batch, seq, getattr(torch, dtype) if dtype else None)
    kinds = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD}
    training = Training(outline, kinds[optimizer](outline.parameters()), own_loss)
    found = size_step(training, inputs, str(device), limit.ceiling)
    if as_json:
        sizes = dataclasses.asdict(found.estimate) | {"peak": found.estimate.peak}
        print(json.dumps(found._asdict() | {"estimate": sizes}))
        return
    weights = str(outline.dtype).removeprefix("torch.")
    print(f"{type(outline).__name__} in {weights} with {optimizer}, on {device}.", end="\n\n")
    print(found.estimate, found.plan, sep="\n\n", end="\n\n")
    for step, rows in (
        ("the plain step", found.largest_plain_batch),
        ("a plan that does not split it", found.largest_unsplit_batch),
    ):
        print(f"Largest batch for {step}:", f"about {rows:,}" if rows else "none fits")
