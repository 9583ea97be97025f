"""Cutting a model into stages of about the same memory, and keeping only this process's."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from snugfit.errors import InputError
from snugfit.nn import internals
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.device import Device
from snugfit.nn.parallel.chain import BlockChain, find_chain
from snugfit.nn.parallel.group import Group, select_device
from snugfit.nn.parallel.pipeline import Pipeline, require_recent_pytorch, require_same_batch
from snugfit.nn.parallel.stage import Stage
from snugfit.nn.planner import Planner
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.batches import moved
from snugfit.nn.training.training import Training

_PARTS_PER_STAGE = 4  # that a batch is taken to run in, for the balance
_CUT = weakref.WeakSet[Any]()


def as_stage(
    training: Training, batch: Any, device_for: Callable[[Training], Device]
) -> tuple[Training, Findings]:
    require_recent_pytorch()
    place, group = select_device(training.device), Group()
    training = dataclasses.replace(training, target=None)
    if training.model in _CUT:
        raise InputError("The model has been cut into stages already. Build and load it anew.")
    require_same_batch(group, batch)
    batch = moved(batch, training.device)
    workload = Workload.of(
        tracer := Tracer(training.with_group(group), batch, training.device.type)
    )
    _check(training, workload)
    chain, rank = find_chain(training, batch), dist.get_rank()
    ends = group.gather(_balanced(training, workload, chain, group.size))[0]
    stretches = list(map(range, [0, *ends], ends))
    findings = _findings(tracer, workload, batch, device_for(training))
    needs = [_names_needed(chain, stretch) for stretch in stretches]
    for own, stretch in zip(needs, stretches, strict=True):  # a link is its stage's, used or not
        own |= _names_in(training, chain, stretch)
    needs[0] |= set(training.named_tensors()).difference(*needs)
    weights = dict(training.model.named_parameters())
    holders = {name: [k for k, each in enumerate(needs) if name in each] for name in weights}
    stage = Stage(training.loss_fn, chain.links, stretches[rank])
    _CUT.add(training.model)
    _keep_only(training, needs[rank], stage.skipped, place)
    shared = [
        (weights[name] if rank in ranks else None, tuple(ranks))
        for name, ranks in holders.items()
        if ranks[1:]
    ]
    pipeline = Pipeline(stage, shared, is_random=workload.trace.is_random)
    pipeline.training = dataclasses.replace(
        training, loss_fn=stage.loss, group=pipeline, owners=(training.loss_fn,)
    )
    return pipeline.training, findings


def _check(training: Training, workload: Workload) -> None:
    if workload.trace.is_real:
        raise InputError(
            "A pipeline needs a step that can be traced with fake tensors, and this one cannot. "
            "Try bfloat16 weights, or DistributedDataParallel."
        )
    if training.precision == "float16":
        raise InputError('A pipeline does not scale its loss. Use precision="bfloat16".')
    if training.same_masks and workload.trace.is_random:
        raise InputError("Each stage of a pipeline draws its own dropout masks. Drop same_masks.")
    if len(training.weights()) > len(list(training.model.parameters())):
        raise InputError("A pipeline trains only the model's weights. Put the others into it.")


def _findings(tracer: Tracer, workload: Workload, batch: Any, device: Device) -> Findings:
    """Only the whole model can make a trial, so it tries all that a stage may come to use."""
    runner = Runner(workload.training, device)
    try:
        return Planner(runner).try_all(tracer, workload, batch)
    finally:
        runner.close(math.inf)


def _names_needed(chain: BlockChain, stretch: range) -> set[str]:
    return {each for k in stretch for each in chain.needs[k] if isinstance(each, str)}


def _names_in(training: Training, chain: BlockChain, stretch: range) -> set[str]:
    """Step k of a chain starts with link k - 1."""
    prefixes = tuple(f"{chain.links[k - 1].name}." for k in stretch if k)
    return {name for name in training.named_tensors() if name.startswith(prefixes)}


def _balanced(training: Training, workload: Workload, chain: BlockChain, stages: int) -> list[int]:
    """Where each stage ends in the chain, such that the largest is the smallest."""
    steps, bytes_of = len(chain.needs), _stage_bytes(training, workload, chain, stages)
    owners = {name: k for k in range(steps) for name in _names_in(training, chain, range(k, k + 1))}

    def is_closed(stretch: range) -> bool:
        """Whether its input is all that it takes from other stages."""
        needs = frozenset().union(*(chain.needs[k] for k in stretch))
        places = (each + 1 if isinstance(each, int) else owners.get(each) for each in needs)
        return all(place is None or place in stretch for place in places)

    @functools.cache
    def best(start: int, left: int) -> tuple[float, list[int]]:
        options: list[tuple[float, list[int]]] = [(math.inf, [])]
        for end in [steps] if left == 1 else range(start + 1, steps - left + 2):
            if is_closed(stretch := range(start, end)):
                size, ends = best(end, left - 1) if left > 1 else (0.0, [])
                options.append((max(size, bytes_of(stretch, left)), [end, *ends]))
        return min(options)

    size, ends = best(0, stages)
    if size == math.inf:
        raise InputError(
            f"The model cannot be cut into {stages} stages: it has {len(chain.links)} blocks that "
            "return a tensor like their input, and only that tensor may cross a cut. A random draw "
            'that both sides use belongs in the batch. Or use parallel="fsdp", or fewer processes.'
        )
    return ends


def _stage_bytes(
    training: Training, workload: Workload, chain: BlockChain, stages: int
) -> Callable[[range, int], float]:
    """Of a stretch, given how many micro-batches it has under way. One with nothing to train is
    no stage.
    """
    trace, state = workload.trace, workload.optimizer.state
    names, weights = [each[0] for each in training.names()], trace.weights
    lasting = dict(zip(names, weights["size"] * (1 + weights["trainable"]) + state, strict=True))
    trained = {
        name
        for name, is_updated in zip(names, workload.optimizer.updated, strict=True)
        if is_updated
    }
    starts = dict(zip(trace.calls["block"].tolist(), trace.calls["start"].tolist(), strict=True))
    moments = [starts[list(training.blocks).index(link.name)] for link in chain.links]
    saved = trace.storages[np.unique(trace.saves["storage"][~trace.saves["is_input"]])]
    steps = np.searchsorted(moments, saved["born"], "right")
    parts = min(workload.rows, _PARTS_PER_STAGE * stages)
    activations = np.bincount(steps, saved["size"], len(chain.needs)) / parts

    def bytes_of(stretch: range, under_way: int) -> float:
        needed = _names_needed(chain, stretch)
        size = sum(lasting.get(name, 0) for name in needed) if needed & trained else math.inf
        return size + min(under_way, parts) * activations[stretch].sum()

    return bytes_of


def _refuse(*_args: Any, **_kwargs: Any) -> None:
    raise InputError(
        "This process has only one stage of the model. Save the stages with "
        "torch.distributed.checkpoint, and load that into a whole model."
    )


def _keep_only(
    training: Training, names: set[str], skipped: list[str], device: torch.device
) -> None:
    """A skipped link is emptied. Other code may still run on what is dropped, so that gets zeros.

    Neither shows in `state_dict`, so those of the stages make up the model's.
    """
    model, optimizer = training.model, training.optimizer
    kept = {tensor for name, tensor in training.named_tensors().items() if name in names}
    emptied = {module for name in skipped for module in model.get_submodule(name).modules()}
    for name in skipped:
        vars(model.get_submodule(name))["forward"] = _refuse
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse
    for module in model.modules():
        for name, tensor in [
            *internals.own_parameters(module).items(),
            *internals.own_buffers(module).items(),
        ]:
            if tensor is None or (tensor in kept and module not in emptied):
                continue
            if module in emptied:
                setattr(module, name, None)
                continue
            if name in internals.own_parameters(module):
                tensor = tensor.new_zeros((), device=device).expand(tensor.shape)
            delattr(module, name)
            module.register_buffer(name, tensor, persistent=False)
    for group in optimizer.param_groups:
        places = [k for k, weight in enumerate(group["params"]) if weight in kept]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [group[key][k] for k in places]
    for weight in optimizer.state.keys() - kept:
        del optimizer.state[weight]
    if device != training.device:
        model.to(device)
        optimizer.load_state_dict(optimizer.state_dict())  # which moves it to the weights
