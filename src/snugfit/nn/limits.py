"""The limits and the device that the user has given."""

import dataclasses
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit.errors import InputError
from snugfit.memory.limits import Limit, LimitSetting, check_device_limit
from snugfit.memory.spill import cache_folder
from snugfit.nn.devices.accelerator import Accelerator, placed
from snugfit.nn.devices.cpu import Cpu
from snugfit.nn.devices.device import Device
from snugfit.nn.training.origins import is_quantised
from snugfit.nn.training.training import Training
from snugfit.runtime.files import PathLike


class Limits(NamedTuple):
    memory: LimitSetting
    device_memory: LimitSetting
    spill_dir: PathLike | None
    device: torch.device | None
    is_host_only: bool  # whether just the host's was given

    @classmethod
    def checked(
        cls,
        memory: LimitSetting,
        device_memory: LimitSetting,
        spill_dir: PathLike | None,
        device: str | torch.device | None,
    ) -> "Limits":
        check_device_limit(device_memory)
        is_host_only = not Limit.parse(memory).is_auto and device_memory == "auto"
        place = None if device is None else placed(device)
        return cls(memory, device_memory, spill_dir, place, is_host_only)

    def aimed(self, training: Training) -> Training:
        if training.origin.type == "meta" or (self.device and self.device.type == "meta"):
            raise InputError("The model has no weights. Load them, or call snugfit.nn.estimate.")
        if self.device not in (None, training.origin) and training.origin.type != "cpu":
            raise InputError(
                f"The model is on {training.origin}, and device is {self.device}. "
                "Leave the model on the CPU, or drop device."
            )
        if self.device not in (None, training.origin) and any(
            map(is_quantised, training.weights())
        ):
            raise InputError(
                "Quantised weights cannot be moved. Load them on the GPU, and drop device."
            )
        return dataclasses.replace(training, target=self.device) if self.device else training

    def device_for(self, training: Training) -> Device:
        return self.device_at(training.device)

    def device_at(self, place: torch.device) -> Device:
        ceiling = Limit.parse(self.memory).ceiling
        if place.type != "cpu":
            return Accelerator(place, self.device_memory, ceiling)
        if self.device_memory != "auto":
            raise InputError(
                "The model is on the CPU, so give memory_limit, not device_memory_limit. "
                'Or give device="cuda" too, to train it on a GPU.'
            )
        return Cpu(ceiling, Path(self.spill_dir) if self.spill_dir else cache_folder())

    def warn_if_only_on_the_host(self, training: Training) -> None:
        if self.is_host_only and training.device.type != "cpu":
            warnings.warn(
                f"The model trains on {training.device}, and memory_limit bounds only the host's "
                "memory. Give device_memory_limit to bound the device's.",
                stacklevel=3,
            )
