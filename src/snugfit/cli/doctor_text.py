"""The findings of `snugfit doctor`, as text."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from snugfit.cli.environment import Facts
from snugfit.memory.limits import AUTO_SHARE
from snugfit.memory.limits import format_size as size

Lines = Iterator[tuple[str, object]]  # each is a label and its value


def section_text(name: str, facts: Any) -> str:
    lines = [("error", facts["error"])] if "error" in facts else _SECTIONS[name](facts)
    return "\n".join([name.capitalize(), *(_wrapped(*each) for each in lines)])


def _wrapped(label: str, value: object) -> str:
    start = f"  {label:15} "
    return textwrap.fill(
        str(value),
        100,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _versions(facts: Facts) -> Lines:
    yield from ((each, facts[each]) for each in ("snugfit", "python", "system"))
    yield "portable mode", "off" if facts["linux_calls"] else "on"
    libraries = facts["required"] | facts["optional"]
    for kind in ("required", "optional"):
        yield kind, " ".join(f"{x}={v}" for x, v in facts[kind].items() if v) or "none"
    yield "not installed", " ".join(x for x, v in libraries.items() if not v) or "none"


def _memory(facts: Facts) -> Lines:
    yield "physical", f"{size(facts['physical'])}, with {size(facts['available'])} available"
    for each in facts["cgroups"]:
        yield "cgroup", f"{size(each['limit'])}, with {size(each['free'])} free: {each['file']}"
    if not facts["cgroups"]:
        yield "cgroup", "no limit"
    space = facts["address_space_limit"]
    yield "ulimit -v", f'{size(space)}, which "auto" ignores' if space else "no limit"
    rule = f"{AUTO_SHARE:.0%} of the least that is available or free"
    yield '"auto"', f"{size(facts['auto'])}: the {size(facts['held'])} held now, plus {rule}"


def _threads(facts: Facts) -> Lines:
    yield "default", f"{facts['default']}, on a machine with {facts['cores']} cores"


def _cache(facts: Facts) -> Lines:
    yield "folder", facts["folder"] + ", which CANNOT BE WRITTEN" * (not facts["writable"])
    yield "size", f"{size(facts['size'])} of {size(facts['size_limit'])}"
    yield "free disk", size(facts["free_disk"])


def _kernels(facts: Facts) -> Lines:
    yield "folder", facts["folder"]
    yield "compiled", facts["compiled"] or "none yet, so the next fit compiles what it needs"


def _devices(facts: Facts) -> Lines:
    for gpu in facts["gpus"]:
        yield gpu["device"], gpu["name"] + f", {size(gpu['memory'])}" * bool(gpu["memory"])
    if not facts["gpus"]:
        yield "gpu", f"none: {facts['why_none']}"


def _variables(facts: Facts) -> Lines:
    yield from ((key, repr(value)) for key, value in facts.items())
    if not facts:
        yield "set", "none that change how snugfit runs"


def _checks(checks: list[Facts]) -> Lines:
    for each in checks:
        yield f"{each['name']} on {each['device']}", f"{each['outcome']}: {each['reason']}"


_SECTIONS: dict[str, Callable[[Any], Lines]] = {
    "versions": _versions,
    "memory": _memory,
    "threads": _threads,
    "cache": _cache,
    "kernels": _kernels,
    "devices": _devices,
    "variables": _variables,
    "checks": _checks,
}
