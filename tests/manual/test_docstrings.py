"""Public docstrings follow the NumPy convention, and their examples give what they show."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
import textwrap

import pandas
import pytest
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import snugfit
from snugfit.linear.model import FitReport
from tests.manual.harness import ROOT
from tests.manual.public import NAMESPACES, RETURNED, public

NOT_REQUIRED = {
    "ES01",  # a paragraph after the summary
    "GL01",  # a line break before the summary
    "SA01",  # a See Also section
    "SS05",  # a verb as the summary's first word
}


def faults(name, thing):
    allowed = NOT_REQUIRED | ({"PR01"} if name in RETURNED else set())
    if hasattr(thing, "fit"):
        allowed.add("PR03")  # the order: a signature has the parameters of its base classes first
    found = [message for code, message in validate(name)["errors"] if code not in allowed]
    sections = NumpyDocString(inspect.getdoc(thing) or "")
    examples = "\n".join(sections["Examples"])
    if ">>> " not in examples or "+SKIP" in examples:
        found.append("It needs an example, all of which runs")
    if raises(thing) and not sections["Raises"]:
        found.append("It raises, and has no Raises section")
    if inspect.isclass(thing):
        listed = {
            each.strip() for entry in sections["Attributes"] for each in entry.name.split(",")
        }
        for member, value in vars(thing).items():
            is_public = isinstance(value, property) and not member.startswith("_")
            if is_public and not value.__doc__ and member not in listed:
                found.append(f"The property {member} is not described")
    return found


def raises(thing):
    """Whether its own body does, which is as far as reading it can tell."""
    if inspect.isclass(thing):
        return hasattr(thing, "__post_init__") and raises(thing.__post_init__)
    tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
    return any(isinstance(node, ast.Raise) and node.exc for node in ast.walk(tree))


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_docstrings_are_complete(namespace):
    found = [f"{name}: {x}" for name, each in public(namespace).items() for x in faults(name, each)]
    assert not found, "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_examples_give_what_they_show(namespace):
    # In a process of their own, since they state memory limits.
    command = [sys.executable, "-Werror::UserWarning", "-m", "tests.manual.public", namespace]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("namespace", "page"), list(zip(NAMESPACES, ["linear", "nn", "jax"], strict=True))
)
def test_the_reference_lists_every_public_name(namespace, page):
    text = (ROOT / "docs" / "reference" / f"{page}.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^   ~?(?:\w+\.)*(\w+)$", text, re.MULTILINE))
    names = {x.__qualname__ for x in public(namespace).values()}
    assert {name for name in names if "." not in name} <= listed


@pytest.mark.parametrize(
    "name", [x for x in snugfit.__all__ if hasattr(getattr(snugfit, x), "fit")]
)
def test_an_estimator_documents_the_attributes_that_it_has(name):
    estimator = getattr(snugfit, name)()
    estimator.set_params(**{x: "auto" for x in ("C", "alpha") if hasattr(estimator, x)})
    frame = pandas.DataFrame({"x": [float(k % 7) for k in range(40)]})
    estimator.fit(frame, [1 + (k % 7 + k % 3 > 4) for k in range(40)])
    documented = {entry.name for entry in NumpyDocString(estimator.__doc__)["Attributes"]}
    assert documented == {x for x in vars(estimator) if x.endswith("_")}


def test_the_reference_has_every_field_of_the_report():
    text = (ROOT / "docs" / "reference" / "report.md").read_text(encoding="utf-8")
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
    assert set(re.findall(r"\w+", first_cells)) == {x.name for x in dataclasses.fields(FitReport)}
