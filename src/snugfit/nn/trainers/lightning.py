"""A limit inside a Lightning module's training."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.nn.techniques.micro_batches import UnevenError
from snugfit.nn.trainers.hosted import HostedPlan, Limits, check_one_process
from snugfit.nn.training import Hosting, Training
from snugfit.nn.trees import map_tensors

_PRECISIONS = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}


def add_limit(module: Any, package: str, limits: Limits) -> None:
    """`package` is the one of Lightning's two names that the module was built with."""
    vars(module)["configure_callbacks"] = partial(_callbacks, module, package, limits)


def _callbacks(module: Any, package: str, limits: Limits) -> list[Any]:
    own = type(module).configure_callbacks(module) or []
    kind = type("SnugfitLimit", (_Guest, importlib.import_module(package).Callback), {})
    # A trainer that is used again has the last one still.
    module.trainer.callbacks = [c for c in module.trainer.callbacks if not isinstance(c, _Guest)]
    return [*(own if isinstance(own, list | tuple) else [own]), kind(module, limits)]


class _Guest:
    """A callback that stands in for the strategy's `training_step` while the module trains."""

    def __init__(self, module: Any, limits: Limits) -> None:
        self._module, self._limits = module, limits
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
        if not self._plan:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._hosting = Hosting(
                trainer.accumulate_grad_batches > 1, scaler and scaler.get_scale
            )
            training = Training(
                module,
                optimizer,
                self._loss,
                _PRECISIONS.get(trainer.precision),
                same_masks=self._limits.same_masks,
                hosting=self._hosting,
            )
            self._plan = HostedPlan(training, self._limits, batch)
            print(self._plan, file=sys.stderr)
        loss = self._plan.loss(batch)
        for name, value, args, options in self._logs:
            module.log(name, loss.detach() if value is None else value, *args, **options)
        return loss if self._extras is None else self._extras | {"loss": loss}

    def _loss(self, module: Any, batch: Any) -> Any:
        """It runs on stand-ins and on parts of a batch too, so what it logs is put off."""
        logs: list[Any] = []
        metrics = [each for each in module.modules() if hasattr(each, "metric_state")]
        for metric in metrics:  # tracing undoes assignments, but no change in place
            vars(metric).update(map_tensors(Tensor.clone, metric.metric_state))
        updates = [metric.update_count for metric in metrics]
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
        if more or updates != [metric.update_count for metric in metrics]:
            self._hosting.split_obstacle = "training_step logs or returns more than its loss"
            if self._plan and self._plan.is_splitting:
                raise UnevenError
        return loss


@contextmanager
def _logging_to(module: nn.Module, log: Callable[..., None]) -> Iterator[None]:
    vars(module)["log"] = log
    try:
        yield
    finally:
        del vars(module)["log"]
