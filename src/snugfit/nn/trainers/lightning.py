"""A limit inside Lightning's trainer."""

import importlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.nn.guard import Guard
from snugfit.nn.limits import Limits
from snugfit.nn.trainers.checkpoints import loading
from snugfit.nn.trainers.hosted import HostedPlan, guarded
from snugfit.nn.training.training import Hosting
from snugfit.runtime.files import write_atomically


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
    """A callback, for one of the trainer's runs."""

    def __init__(self, module: Any, limits: Limits, same_masks: bool) -> None:
        self._module, self._limits, self._same_masks = module, limits, same_masks
        self._guard: Guard | None = None
        self._run, self._loading, self._evaluation = ExitStack(), ExitStack(), ExitStack()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._guard, io = None, trainer.strategy.checkpoint_io
        if module is self._module and type(io).__name__ == "TorchCheckpointIO":
            for name, method in (("load_checkpoint", self._load), ("save_checkpoint", self._save)):
                vars(io)[name] = partial(method, getattr(type(io), name).__get__(io))
                self._run.callback(vars(io).pop, name, None)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """The model is on its device by now, and the optimizer's state is not yet loaded."""
        if module is not self._module:
            return
        if len(trainer.optimizers) != 1:
            raise InputError(
                f"A limit needs one optimizer, and the module has {len(trainer.optimizers)}. "
                "In a loop of your own, give each network its own limit and optimizer."
            )
        may_change = any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks)
        accumulates = may_change or trainer.accumulate_grad_batches > 1
        hosting = Hosting(accumulates or not module.automatic_optimization, keeps_outputs=False)
        plan = HostedPlan(
            self._guarded(),
            trainer.optimizers[0],
            self._limits,
            hosting,
            same_masks=self._same_masks,
        )
        self._run.callback(plan.close)

    def on_train_batch_start(self, trainer: Any, module: Any, _: Any, number: int) -> None:
        is_first = number % trainer.accumulate_grad_batches == 0
        if module is self._module and module.automatic_optimization and is_first:
            trainer.optimizers[0].zero_grad()  # Lightning would only after the forward pass

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if module is self._module:
            self._evaluation.enter_context((guard := self._guarded()).phase("evaluation"))
            self._evaluation.enter_context(guard.spilling())

    def on_validation_end(self, *_: object) -> None:
        self._evaluation.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, *_: object, **__: object) -> None:
        for each in (self._loading, self._evaluation, self._run):
            each.close()

    on_exception = teardown

    def _guarded(self) -> Guard:
        self._loading.close()
        self._guard = self._guard or guarded(self._module, self._limits)
        return self._guard

    def _load(self, own: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own would read the whole file."""
        if "://" in str(path) or not Path(path).is_file():
            return own(path, *args, **kwargs)
        self._loading.enter_context(loading(self._module))
        return torch.load(path, "cpu", weights_only=kwargs.get("weights_only"), mmap=True)

    def _save(self, own: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Lightning's own would build the whole file in memory."""
        with self._guarded().phase("saving a checkpoint"):
            if "://" in str(path) or storage_options is not None:
                return own(checkpoint, path, storage_options)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path, durable=False) as file:
                return torch.save(checkpoint, file)
