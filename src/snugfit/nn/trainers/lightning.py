"""A limit inside a Lightning module's training."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.nn.limits import Limits
from snugfit.nn.running.accumulation import UnevenError
from snugfit.nn.trainers.hosted import HostedPlan, check_one_process
from snugfit.nn.training.training import Hosting, Training
from snugfit.nn.training.trees import map_tensors
from snugfit.runtime.messages import say

_PRECISIONS = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}


def add_limit(module: Any, package: str, limits: Limits, same_masks: bool) -> None:
    """`package` is the one of Lightning's two names that the module was built with."""
    vars(module)["configure_callbacks"] = partial(_callbacks, module, package, limits, same_masks)


def _callbacks(module: Any, package: str, limits: Limits, same_masks: bool) -> list[Any]:
    own = type(module).configure_callbacks(module) or []
    kind = type("SnugfitLimit", (_Guest, importlib.import_module(package).Callback), {})
    # A trainer that is used again has the last one still.
    module.trainer.callbacks = [c for c in module.trainer.callbacks if not isinstance(c, _Guest)]
    return [*(own if isinstance(own, list | tuple) else [own]), kind(module, limits, same_masks)]


class _Guest:
    """A callback that stands in for the strategy's `training_step` while the module trains."""

    def __init__(self, module: Any, limits: Limits, same_masks: bool) -> None:
        self._module, self._limits, self._same_masks = module, limits, same_masks
        self._plan: HostedPlan | None = None
        self._logs: list[tuple[Any, ...]] = []  # a value of None stands for the loss
        self._extras: dict[str, Any] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if module is not self._module:
            return
        check_one_process(trainer.world_size)
        if not module.automatic_optimization:
            raise InputError(
                "A limit needs automatic optimization. Or call snugfit.nn.plan yourself."
            )
        self._own_step = trainer.strategy.training_step
        trainer.strategy.training_step = partial(self._step, trainer)

    def on_train_end(self, trainer: Any, *_: object) -> None:
        vars(trainer.strategy).pop("training_step", None)
        if self._plan:
            self._plan.close()
        self._plan = None

    on_exception = on_train_end

    def _step(self, trainer: Any, batch: Any, *rest: Any) -> Any:
        module, (optimizer,) = self._module, trainer.optimizers
        if trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            optimizer.zero_grad()  # Lightning would only after the forward pass
        self._rest = rest
        try:
            self._plan = self._plan or self._new_plan(trainer, batch)
            loss = self._plan.loss(batch)
        except _SkippedError:
            loss = None
        for name, value, args, options in self._logs:
            module.log(
                name,
                loss.detach() if value is None and loss is not None else value,
                *args,
                **options,
            )
        return loss if self._extras is None else self._extras | {"loss": loss}

    def _new_plan(self, trainer: Any, batch: Any) -> HostedPlan:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        may_change = any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks)
        accumulates = may_change or trainer.accumulate_grad_batches > 1

        def loss_factor() -> float:
            return (scaler.get_scale() if scaler else 1.0) / trainer.accumulate_grad_batches

        self._hosting = Hosting(accumulates, loss_factor, bool(scaler))
        training = Training(
            self._module,
            trainer.optimizers[0],
            self._loss,
            _PRECISIONS.get(trainer.precision),
            same_masks=self._same_masks,
            hosting=self._hosting,
        )
        say(plan := HostedPlan(training, self._limits, batch))
        return plan

    def _loss(self, module: Any, batch: Any) -> Any:
        """It runs on fake tensors and on parts of a batch too, so what it logs is put off."""
        logs: list[Any] = []
        counts = {m: m.update_count for m in module.modules() if hasattr(m, "update_count")}
        with _logging_to(module, lambda name, value, *a, **k: logs.append((name, value, a, k))):
            output = self._own_step(batch, *self._rest)
        loss, self._extras = output, None
        if isinstance(output, Mapping):
            loss = output.get("loss")
            self._extras = map_tensors(Tensor.detach, {**output, "loss": None})
        self._logs = [
            (name, None if value is loss else map_tensors(Tensor.detach, value), *rest)
            for name, value, *rest in logs
        ]
        more = any(value is not loss for _, value, *_ in logs) or len(self._extras or ()) > 1
        updated = (metric.update_count != count for metric, count in counts.items())
        if more or any(updated):
            self._hosting.split_obstacle = "training_step logs or returns more than its loss"
            if self._plan and self._plan.is_splitting:
                raise UnevenError(self._hosting.split_obstacle)
        if output is None:
            raise _SkippedError
        return loss


class _SkippedError(BaseException):
    """`training_step` has returned None. That is no fault for the plan to look into."""


@contextmanager
def _logging_to(module: nn.Module, log: Callable[..., None]) -> Iterator[None]:
    vars(module)["log"] = log
    try:
        yield
    finally:
        del vars(module)["log"]
