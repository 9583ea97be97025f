"""A limit inside Hugging Face's `Trainer`, and those of TRL and Sentence Transformers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

from torch import nn

from snugfit.errors import InputError
from snugfit.nn.guard import Guard
from snugfit.nn.limits import Limits
from snugfit.nn.trainers.checkpoints import loading
from snugfit.nn.trainers.hosted import HostedPlan, guarded
from snugfit.nn.training.training import Hosting

_SAVING = "saving a checkpoint"
_TRL_WIDTH, _CLASSES_AT_ONCE = "_CHUNKED_LOGPROB_CHUNK_SIZE", 1024


class TrainerGuest:
    """It wraps the trainer's methods. A second one replaces the first."""

    def __init__(self, trainer: Any, limits: Limits, same_masks: bool) -> None:
        refused = {
            "DeepSpeed": trainer.is_deepspeed_enabled,
            "FSDP": trainer.is_fsdp_enabled,
            "torch_compile": trainer.args.torch_compile,
            "several GPUs in one process (use torchrun)": trainer.args.n_gpu > 1,
        }
        for name in filter(refused.__getitem__, refused):
            raise InputError(f"A limit does not work with {name}. Turn that off.")
        self._trainer, self._limits, self._same_masks = trainer, limits, same_masks
        self._guarding: tuple[nn.Module, Guard] | None = None
        self._plan: HostedPlan | None = None
        self._optimizer: Any = None
        contexts: dict[str, Callable[[], AbstractContextManager[object]]] = {
            "train": self._training,
            "training_step": lambda: nullcontext(self._planned()),
            "evaluation_loop": self._evaluating,
            "_load_from_checkpoint": self._loading,
            "_load_best_model": self._loading,
            "_load_optimizer_and_scheduler": self._resuming,
            "_save_checkpoint": lambda: self._guard().phase(_SAVING),
            "save_model": lambda: self._guard().phase(_SAVING),
        }
        for name, context in contexts.items():
            own = vars(trainer).get(name) or getattr(trainer, name)
            setattr(trainer, name, _within(context, getattr(own, "unlimited", own)))

    def _guard(self) -> Guard:
        """`model_init` makes a new model for each run."""
        trainer = self._trainer
        if not self._guarding or self._guarding[0] is not trainer.model:
            self._close()
            held = (
                x
                for each in vars(trainer).values()
                for x in (each if type(each) is list else [each])
            )
            others = [each for each in held if isinstance(each, nn.Module)]
            self._guarding = trainer.model, guarded(trainer.model, self._limits, others)
        return self._guarding[1]

    @contextmanager
    def _training(self) -> Iterator[None]:
        try:
            with _narrow_head():
                yield
        finally:
            self._close()

    def _planned(self) -> HostedPlan:
        trainer, guard = self._trainer, self._guard()
        if not self._plan or self._optimizer is not trainer.optimizer:  # it may start anew
            self._close()
            hosting = Hosting(trainer.args.gradient_accumulation_steps > 1, keeps_outputs=False)
            self._optimizer = trainer.optimizer
            self._plan = HostedPlan(
                guard, trainer.optimizer, self._limits, hosting, same_masks=self._same_masks
            )
        return self._plan

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with self._guard().phase("loading a checkpoint"), loading(self._trainer.model):
            yield

    def _resuming(self) -> AbstractContextManager[None]:
        self._planned()  # which takes the optimizer's state to the slower tier as it is loaded
        return self._loading()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        trainer, guard = self._trainer, self._guard()
        if own := trainer.compute_metrics:
            trainer.compute_metrics = _within(partial(guard.phase, "compute_metrics"), own)
        try:
            with guard.phase("evaluation"), guard.spilling(), _narrow_head():
                yield
        finally:
            trainer.compute_metrics = own

    def _close(self) -> None:
        plan, self._plan = self._plan, None
        if plan:
            plan.close()


@contextmanager
def _narrow_head() -> Iterator[None]:
    """TRL's own chunks of the logits take up to 3GB on a CPU. Their width changes no result."""
    settings = vars(sys.modules.get("trl.trainer.utils", object))
    if not (width := settings.get(_TRL_WIDTH)):
        yield
        return
    settings[_TRL_WIDTH] = min(width, _CLASSES_AT_ONCE)
    try:
        yield
    finally:
        settings[_TRL_WIDTH] = width


def _within(
    context: Callable[[], AbstractContextManager[object]], function: Callable[..., Any]
) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    vars(call)["unlimited"] = function
    return call
