"""The public functions, classes and methods. As a script, it runs one namespace's examples."""

import contextlib
import doctest
import importlib
import inspect
import sys
import tempfile

NAMESPACES = "snugfit", "snugfit.nn", "snugfit.jax"
# Classes that users are handed and never make, so that their constructors are not public.
RETURNED = (
    "snugfit.linear.coefficients.Summary",
    "snugfit.linear.serving.PredictOnly",
    "snugfit.nn.Estimate",
    "snugfit.nn.Plan",
    "snugfit.nn.Watch",
)


def public(namespace):
    """Each object by a name that leads to it. A method that classes share comes once."""
    names = [f"{namespace}.{name}" for name in importlib.import_module(namespace).__all__]
    if namespace == "snugfit":
        names += [name for name in RETURNED if name.startswith("snugfit.linear.")]
    found = {}
    for name in names:
        module, _, last = name.rpartition(".")
        found[thing := getattr(importlib.import_module(module), last)] = name
        for member, method in inspect.getmembers(thing, _is_our_method):
            if not member.startswith("_") and member != "get_metadata_routing":  # scikit-learn's
                found.setdefault(inspect.unwrap(method), f"{name}.{member}")
    return {name: thing for thing, name in found.items()}


def _is_our_method(member):
    return inspect.isfunction(member) and member.__module__.startswith("snugfit.")


def run_examples(namespace):
    """Each docstring starts in an empty folder, with nothing imported."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, thing in public(namespace).items():
        text, names = inspect.getdoc(thing) or "", {"__name__": "__main__"}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, None))
    return runner.summarize()


if __name__ == "__main__":
    failed, attempted = run_examples(sys.argv[1])
    sys.exit(failed > 0 or attempted == 0)
