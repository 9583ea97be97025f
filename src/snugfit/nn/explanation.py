"""A decision in words."""

from collections.abc import Iterator

from snugfit.errors import MemoryLimitError
from snugfit.memory.heap import USUAL_THRESHOLD
from snugfit.memory.limits import format_size
from snugfit.nn.decision import Decision
from snugfit.nn.forecast import forecast
from snugfit.nn.ledger import Kind
from snugfit.nn.mix import OUTSIDE, Mix, Streamed, Update
from snugfit.nn.techniques.sharding import Sharded, separable_blocks
from snugfit.nn.training import Training

_NAMED_BLOCKS = 3
_PROCESSES, _OFFER_MARGIN = (2, 4, 8, 16, 32, 64), 1.05


def explain(decision: Decision, training: Training, ceiling: int) -> str:
    chosen, plain = decision.chosen, decision.plain
    rows = plain.mix.rows
    lines = [f"A step on {rows} row{'s' * (rows != 1)}, under a limit of {format_size(ceiling)}."]
    lines += filter(None, [training.team.words])
    if decision.is_plain:
        lines += ["The plain step fits, so nothing is changed."]
    else:
        likely, worst = (
            format_size(decision.base + int(each)) for each in (plain.likely, plain.worst)
        )
        lines += [f"The plain step would take about {likely}, and up to {worst}. The plan:"]
        lines += [f"  - {line}" for line in _techniques(decision, training)]
        lines += [f"  {name}: not used, as {why}." for name, why in decision.obstacles.items()]
        lines += [f"Predicted time: about {chosen.seconds / plain.seconds:.2f}× the plain step's."]
    if training.precision:
        scaled = ", with loss scaling" * (training.precision == "float16")
        lines += [
            f"As asked, it computes in {training.precision}{scaled}. That changes the numbers."
        ]
    if training.compile:
        lines += ["As asked, each block is compiled."]
    if decision.is_measured:
        lines += ["The step could not be traced, so a few rows were run and the sizes scaled up."]
    return "\n".join(
        [*lines, f"Predicted peak: {format_size(decision.peak)}", *_breakdown(decision)]
    )


def refusal(decision: Decision, training: Training, ceiling: int) -> MemoryLimitError:
    assert decision.needed is not None
    lines = [
        f"The memory limit of {format_size(ceiling)} is too small for this step. "
        f"Raise the limit to {format_size(decision.needed)} or more.",
        f"{format_size(decision.held)} is held already. The smallest plan would hold, at its peak:",
        *_breakdown(decision),
        "It would use:",
        *(f"  - {line}" for line in _techniques(decision, training)),
        *(f"  {name}: not used, as {why}." for name, why in decision.obstacles.items()),
        *_offer(decision, training, ceiling),
    ]
    return MemoryLimitError("\n".join(lines), decision.needed)


def name_of(kind: Kind) -> str:
    return kind.name.lower().replace("_", " ")


def table(sizes: dict[str, int]) -> list[str]:
    width = max(map(len, sizes))
    return [f"  {name:{width}}  {size / 1e6:9,.1f}MB" for name, size in sizes.items()]


def _offer(decision: Decision, training: Training, ceiling: int) -> Iterator[str]:
    """To divide the model, if that would do."""
    if training.team.size > 1 or training.hosting or decision.is_measured:
        return
    setting, trace = decision.plain.ledger.setting, decision.plain.ledger.trace
    blocks = separable_blocks(trace, list(training.blocks), training.names())
    staying, rows = trace.weights["size"].sum() - sum(blocks.values()), decision.mix.rows
    again = frozenset(range(len(training.blocks))) - trace.unrepeatable
    mix = Mix(rows, checkpointed=again, heap_below=decision.mix.heap_below)
    for count in _PROCESSES:
        divided = setting._replace(team=Sharded(count, staying, list(blocks.values())))
        peak = decision.base + int(forecast(divided, trace.scaled(rows), mix).worst)
        if peak * _OFFER_MARGIN < ceiling:
            yield (
                f"No plan fits one process. Start {count} with torchrun, and pass "
                f'parallel="fsdp", which would take about {format_size(peak)} in each, or '
                'parallel="pipeline".'
            )
            return
    if len(blocks) > 1 and decision.base < ceiling:
        yield 'No plan fits one process. Several may do, under torchrun with parallel="pipeline".'


def _breakdown(decision: Decision) -> list[str]:
    sizes = {name_of(kind): size for kind, size in decision.chosen.at_the_peak().items()}
    sizes["fragmentation"] = max(0, int(decision.chosen.likely) - sum(sizes.values()))
    return table(sizes | {"all else": decision.base})


def _techniques(decision: Decision, training: Training) -> Iterator[str]:
    mix, ledger = decision.mix, decision.chosen.ledger
    tier = "in host memory" if ledger.machine.is_cuda else "on disk"
    if decision.rule and ledger.passes > 1:
        rows = "1 row" if mix.rows == 1 else f"up to {mix.rows} rows"
        how = "weighted by the count that the loss divides by" if decision.rule.is_mean else "added"
        yield f"{ledger.passes} micro-batches of {rows}, {how}"
        if decision.trace.is_random:
            yield "dropout masks differ from the plain step's, and are equal only in distribution"
    if decision.head is not None:
        yield f"{decision.head} and the cross entropy in chunks"
    if mix.checkpointed:
        yield f"checkpointing of {_blocks(mix.checkpointed, training)}"
    if mix.offloaded:
        yield f"activations {tier} for {_blocks(mix.offloaded, training)}"
    if mix.update:
        inside = " inside the backward pass" * (mix.update == Update.IN_BACKWARD)
        yield f"the update in slices{inside}"
    if mix.state_offloaded:
        yield f"optimizer state {tier}"
    if mix.streamed:
        weights = "frozen weights" if mix.streamed == Streamed.FROZEN else "weights"
        yield f"{weights} {tier}, brought in as they are used"
    if ledger.spilled:
        yield f"in all, up to {format_size(int(ledger.spilled))} {tier}"
    if mix.heap_below and mix.heap_below < USUAL_THRESHOLD:
        yield f"malloc gives back freed blocks of {mix.heap_below // 1024}KiB or more at once"


def _blocks(places: frozenset[int], training: Training) -> str:
    names = [
        f"model[{name}]" if name.isdigit() else name
        for place, name in enumerate(training.blocks)
        if place in places
    ]
    if len(names) > _NAMED_BLOCKS:
        names = [f"{len(names)} of {len(training.blocks)} blocks, from {names[0]} to {names[-1]}"]
    parts = [", ".join(names)] * bool(names) + ["all outside the blocks"] * (OUTSIDE in places)
    return ", and ".join(parts)
