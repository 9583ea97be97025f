"""What is wrong with a loop, the evidence, and what to do about it."""

from collections.abc import Callable
from typing import NamedTuple

from snugfit.memory.limits import MB
from snugfit.nn.watching.account import WARM_UP, Account
from snugfit.nn.watching.probe import Moment

_UNEXPLAINED_LEAK = 50 * MB  # in all. A smaller one is reported only if its line is known
_WASTE, _WASTE_SHARE = 100 * MB, 0.7  # of the tensors' peak
_WAITING_SHARE, _COPYING_SHARE = 0.2, 0.1  # of a step
_LEAST_WAIT = 0.5  # seconds
_LEAST_ODD_SIZE, _ODD_SHARE = 32, 0.1  # of the weights. Smaller sizes are mostly the task's
_MANY_OPERATORS, _SMALL_SHARE = 200, 0.4  # of the forward pass's operators' time
_NAMED = 3


class Finding(NamedTuple):
    """A problem that was found in a watched loop.

    Attributes
    ----------
    kind : str
        Its name, such as "leak". `Watch.findings` lists them all.
    evidence : str
        What was measured, with the line of code if that is known.
    remedy : str
        What to do about it.
    """

    kind: str
    evidence: str
    remedy: str


def find(account: Account) -> list[Finding]:
    return [found for rule in _RULES if (found := rule(account))]


def size_text(size: float) -> str:
    return f"{size / MB:,.1f}MB" if size >= MB else f"{size / 1000:,.1f}kB"


def holders(moment: Moment) -> str:
    def largest(sizes: dict[str, int], count: int) -> str:
        ranked = sorted(
            (each for each in sizes if sizes[each] >= 100), key=sizes.__getitem__, reverse=True
        )
        return ", ".join(f"{name} {size_text(sizes[name])}" for name in ranked[:count])

    modules = largest(moment.by_module, _NAMED)
    text = f"Tensors held: {largest(moment.by_category, 5) or 'none'}."
    return text + f" Activations by module: {modules}." * bool(modules)


def _out_of_memory(account: Account) -> Finding | None:
    if not account.failure:
        return None
    how, moment = account.failure
    remedy = "Let snugfit.nn.plan or snugfit.nn.limit fit the step into the limit."
    if _leak(account):
        remedy = "Fix the leak first."
    return Finding("out of memory", f"{how} {holders(moment)}", remedy)


def _leak(account: Account) -> Finding | None:
    growth = account.growth()
    text = f"Memory grows by {size_text(growth)} a step."
    if growth and account.joins_graphs and not account.keeper:
        text += f" Each step's graph is joined to the last at {account.joins_graphs}."
        return Finding("leak", text, "Call .item() or .detach() on what outlives its step.")
    if growth and account.keeper:
        text += f" Tensors are kept at {account.keeper}."
        return Finding("leak", text, "Keep numbers, with .item(), or only the latest few tensors.")
    if growth * account.steps > _UNEXPLAINED_LEAK:
        text += " No line was seen to keep tensors in a list or a dict."
        return Finding("leak", text, "Look for a cache, or for objects that hold tensors.")
    return None


def _fragmentation(account: Account) -> Finding | None:
    traced = account.probe.peak.total if account.probe else 0
    live = max(account.most_live, account.base + traced)
    if account.most_held - live <= max(_WASTE, _WASTE_SHARE * (live - account.base)):
        return None
    text = f"Up to {size_text(account.most_held)} was held, and only {size_text(live)} was alive."
    remedy = "Set MALLOC_MMAP_THRESHOLD_=65536 before the start, or train under snugfit.nn.plan."
    if account.on_gpu:
        remedy = (
            "Pad batches to a few sizes, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    if _leak(account):
        remedy = f"Fix the leak first. If this remains, {remedy[0].lower()}{remedy[1:]}"
    return Finding("fragmentation", text, remedy)


def _slow_loader(account: Account) -> Finding | None:
    seconds = account.seconds_by_phase(account.times.rows[WARM_UP:])
    if seconds["loading"] <= max(_LEAST_WAIT, _WAITING_SHARE * sum(seconds.values())):
        return None
    share = seconds["loading"] / sum(seconds.values())
    text = f"Once it is under way, the loop waits for batches for {share:.0%} of its time"
    text += f", at {account.loading_place}." if account.loading_place else "."
    remedy = (
        "Give the DataLoader more num_workers. snugfit.nn.prefetch hides up to one step's time."
    )
    return Finding("slow loader", text, remedy)


def _slow_copies(account: Account) -> Finding | None:
    step = sum(account.seconds_by_phase().values()) / max(1, account.steps)
    if (
        not account.probe
        or account.steps <= WARM_UP
        or account.probe.copy_seconds <= _COPYING_SHARE * step
    ):
        return None
    text = (
        f"Copies to the GPU hold the loop up for {account.probe.copy_seconds / step:.0%} of a step."
    )
    return Finding("slow copies", text, 'Wrap the loader in snugfit.nn.prefetch(loader, "cuda").')


def _odd_sizes(account: Account) -> Finding | None:
    odd = [
        (count, f"{name} ({' × '.join(map(str, sides))})")
        for name, sides, count in account.sizes
        if any(side % 8 and side >= _LEAST_ODD_SIZE for side in sides)
    ]
    share = sum(count for count, _ in odd) / max(1, sum(count for *_, count in account.sizes))
    if share < _ODD_SHARE:
        return None
    names = ", ".join(name for _, name in sorted(odd, reverse=True)[:_NAMED])
    text = (
        f"{share:.0%} of the weights are in layers with a size that is no multiple of 8: {names}."
    )
    remedy = "Round those sizes up. A GPU's tensor cores and a CPU's vectors work in eights."
    return Finding("odd sizes", text, remedy)


def _small_operators(account: Account) -> Finding | None:
    probe = account.probe
    if not probe or probe.small_operators.total() < _MANY_OPERATORS:
        return None
    if (share := probe.small_seconds / probe.forward_seconds) < _SMALL_SHARE:
        return None
    text = (
        f"{probe.small_operators.total():,} small element-wise operators take {share:.0%} of the "
        f"forward pass. The most are in {probe.small_operators.most_common(1)[0][0]}."
    )
    return Finding("small operators", text, "Fuse them with torch.compile, or use larger batches.")


_RULES: tuple[Callable[[Account], Finding | None], ...] = (
    _out_of_memory,
    _leak,
    _fragmentation,
    _slow_loader,
    _slow_copies,
    _odd_sizes,
    _small_operators,
)
