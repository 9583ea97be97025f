"""A decision in words."""

from collections.abc import Iterator

from snugfit.errors import MemoryLimitError
from snugfit.memory.limits import format_size
from snugfit.nn.costs.model import predict
from snugfit.nn.costs.sharding import Sharded, separable_blocks
from snugfit.nn.costs.timeline import Category
from snugfit.nn.search.decision import Decision
from snugfit.nn.techniques.registry import TECHNIQUES, in_order
from snugfit.nn.techniques.strategy import Strategy

_PROCESSES, _OFFER_MARGIN = (2, 4, 8, 16, 32, 64), 1.05


def explain(decision: Decision, limit: int, module: str = "") -> str:
    """With a `module`, the decision is for the calls of that part of the model."""
    _, chosen, plain, (training, trace, *_), budget, *_ = decision
    rows = f"{trace.rows} row{'s' * (trace.rows != 1)}"
    subject = f"A call of {module}" if module else "A step"
    lines = [f"{subject} on {rows}, under a limit of {format_size(limit)}."]
    lines += filter(None, [training.group.words])
    if decision.is_plain:
        lines += ["The plain step fits, so nothing is changed."]
    else:
        likely, worst = (format_size(budget.base + int(x)) for x in (plain.likely, plain.worst))
        lines += [f"The plain step would take about {likely}, and up to {worst}. The plan:"]
        lines += _techniques(decision)
        if budget.repeats > 1:
            lines += [f"It leaves room for {budget.repeats} such calls before a backward pass."]
        lines += [f"Predicted time: about {chosen.seconds / plain.seconds:.2f}× the plain step's."]
    if training.precision:
        scaled = ", with loss scaling" * (training.precision == "float16")
        lines += [
            f"As asked, it computes in {training.precision}{scaled}. That changes the numbers."
        ]
    if training.compile:
        lines += ["As asked, each block is compiled."]
    if trace.is_real:
        lines += ["The step could not be traced, so a few rows were run and the sizes scaled up."]
    return "\n".join(
        [*lines, f"Predicted peak: {format_size(decision.peak)}", *_breakdown(decision)]
    )


def refusal(decision: Decision, limit: int, limit_name: str) -> MemoryLimitError:
    needed, budget = decision.needed, decision.budget
    assert needed is not None
    first = f"The {limit_name} of {format_size(limit)} is too small for this step. "
    first += f"Raise the limit to {format_size(needed)} or more."
    if 0 < decision.unproven_limit < needed:
        first += f"\nAs little as {format_size(decision.unproven_limit)} may do, with a technique "
        first += "that this limit left no room to try."
    if budget.ceiling < min(limit, needed):
        first = f"The device has only {format_size(budget.ceiling)} for this process, and the step "
        first += f"needs {format_size(needed)}. Free some of its memory."
    lines = [
        first,
        f"{format_size(budget.held)} is held already. The smallest plan would hold, at its peak:",
        *_breakdown(decision),
        "It would use:",
        *_techniques(decision),
        *_offers(decision),
    ]
    return MemoryLimitError("\n".join(lines), needed)


def name_of(kind: Category) -> str:
    return kind.name.lower().replace("_", " ")


def table(sizes: dict[str, int]) -> list[str]:
    width = max(map(len, sizes))
    return [f"  {name:{width}}  {size / 1e6:9,.1f}MB" for name, size in sizes.items()]


def _offers(decision: Decision) -> Iterator[str]:
    """Of other ways to train the model, where they would do."""
    workload, budget = decision.workload, decision.budget
    training, trace, hardware, use, sizes = workload
    if budget.offloadable < sizes.sum() + use.state.sum() + decision.plain.likely:
        more = "A higher memory_limit" if hardware.is_accelerator else "Another spill_dir"
        room = format_size(int(max(0, budget.offloadable)))
        yield f"There is room for only {room} {hardware.tier}. {more} may let it offload more."
    if not hardware.can_store:
        yield "Only on Linux can a plan move weights, gradients and optimizer state to disk."
    if training.origin.type not in ("cpu", "meta") and budget.held > budget.ceiling:
        yield "Or leave the model on the CPU, and name the GPU with device=."
    if training.group.size > 1 or training.hosting or trace.is_real:
        return
    blocks = separable_blocks(trace, list(training.blocks), training.names())
    group = Sharded(sizes.sum() - sum(blocks.values()), list(blocks.values()))
    sharded = workload._replace(training=training.with_group(group))
    trace = trace.scaled(decision.prediction.trace.rows)
    fullest = Strategy().joined(
        *(
            option
            for kind in TECHNIQUES
            if not (kind in decision.findings.dropped or kind.obstacle(sharded))
            for option in kind.options(sharded)
        )
    )
    for count in _PROCESSES:
        share = use._replace(state=use.state / count)
        divided = sharded._replace(optimizer=share, sizes=sizes / count)
        peak = budget.base + int(predict(divided, trace, in_order(fullest)).worst)
        if peak * _OFFER_MARGIN < budget.ceiling:
            yield (
                f"Or share the model among processes. Start {count} with torchrun, and pass "
                f'parallel="fsdp", which would take about {format_size(peak)} in each, or '
                'parallel="pipeline".'
            )
            return
    if len(blocks) > 1 and budget.base < budget.ceiling:
        yield 'Or try several processes, under torchrun with parallel="pipeline".'


def _breakdown(decision: Decision) -> list[str]:
    sizes = {name_of(kind): size for kind, size in decision.prediction.at_the_peak().items()}
    sizes["fragmentation"] = max(0, decision.step_bytes - sum(sizes.values()))
    return table(sizes | {"all else": decision.budget.base})


def _techniques(decision: Decision) -> Iterator[str]:
    workload, findings = decision.workload, decision.findings
    evidence = findings.evidence(decision.strategy)
    for each in in_order(decision.strategy):
        yield from (f"  - {x}" for x in each.describe(workload, evidence.get(type(each))))
    if size := int(decision.prediction.offloaded_bytes):
        yield f"  - in all, up to {format_size(size)} {workload.hardware.tier}"
    for kind in filter(findings.dropped.__contains__, TECHNIQUES):
        yield f"  {kind.name}: not used, as {findings.dropped[kind]}."
