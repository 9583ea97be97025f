"""Hugging Face Transformers: models from a config alone, and the flags that a plan turns off."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.nn.training.training import Training

_CHECKPOINTING = "gradient_checkpointing", "activation_checkpointing", "grad_checkpointing"


@contextmanager
def as_planned(training: Training) -> Iterator[None]:
    """A step of a plan's own has no decoding cache, which would hold keys and values for nothing.

    In another's loop the plan takes over the model's checkpointing, which has no cache either.
    """
    modules = list(training.model.modules())
    flags: list[tuple[Any, str]] = [
        (module, name)
        for module in (modules if training.hosting else ())
        for name in _CHECKPOINTING
        if vars(module).get(name) is True and module.training
    ]
    configs = (vars(each).get("config") for each in modules if flags or not training.hosting)
    flags += [
        (each, "use_cache") for each in list(configs) if getattr(each, "use_cache", 0) is True
    ]
    try:
        for owner, name in flags:
            setattr(owner, name, False)
        yield
    finally:
        for owner, name in flags:
            setattr(owner, name, True)


def own_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def outline_of(
    name: str, rows: int, tokens: int, dtype: torch.dtype | None
) -> tuple[nn.Module, dict[str, Tensor]]:
    """A model without weights, from a hub name, a folder or a config.json, and a batch for it."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise InputError("This needs Transformers. Install it: pip install transformers") from None
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        raise InputError(f"There is no file or folder {name}.")
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"The config of {name} cannot be read. {error}") from None
    dtype = dtype or config.dtype or torch.float32
    ids = torch.zeros(rows, tokens, dtype=torch.long)
    text = {"input_ids": ids, "labels": ids}
    tasks: list[tuple[Any, Any]] = [
        (transformers.AutoModelForSeq2SeqLM, text if config.is_encoder_decoder else None),
        (transformers.AutoModelForMaskedLM, None if getattr(config, "is_decoder", False) else text),
        (transformers.AutoModelForCausalLM, text),
        (transformers.AutoModelForImageClassification, _images(config, rows, dtype)),
    ]
    for task, batch in tasks:
        if batch and type(config) in task._model_mapping:
            if batch is text and tokens > (most := _learned_positions(config) or tokens):
                raise InputError(f"{name} takes at most {most} tokens. Lower --seq.")
            with torch.device("meta"):
                return task.from_config(config, dtype=dtype).train(), batch
    raise InputError(
        f"{name} is a {config.model_type} model, and neither a language model nor an image "
        "classifier. Call snugfit.nn.estimate from Python, with a batch of your own."
    )


def _learned_positions(config: Any) -> int | None:
    return (
        None
        if hasattr(config, "rope_parameters")
        else getattr(config, "max_position_embeddings", None)
    )


def _images(config: Any, rows: int, dtype: torch.dtype) -> dict[str, Tensor]:
    side, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
    shape = (rows, channels, *(side if isinstance(side, list | tuple) else (side, side)))
    pixels = torch.empty(shape, dtype=dtype, device="meta")
    return {"pixel_values": pixels, "labels": torch.zeros(rows, dtype=torch.long)}
