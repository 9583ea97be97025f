"""Makes docstrings that were written for `help()` read well as pages."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref

PUBLIC_CLASS = re.compile(r"[A-Z][a-z]\w+|snugfit(\.\w+)+")
RETURNED = "Estimate", "Plan", "PredictOnly", "Summary", "Watch"  # which users never construct


def backticks(name, raw, text, line, inliner):
    """`text` is code, and also a link if it names one of snugfit's classes or is a full name."""
    code = nodes.literal(raw, text.replace("\0", "\\"))
    if not PUBLIC_CLASS.fullmatch(text):
        return [code], []
    link = pending_xref(raw, code, refdomain="py", reftype="obj", reftarget=text, refspecific=True)
    link["optional"] = True
    return [link], []


def leave_unlinked(app, environment, link, contents):
    return contents if link.get("optional") else None


def skip_others_members(app, what, name, member, skip, options):
    """scikit-learn's own methods are in its manual, and attributes are in the class's docstring."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    is_ours = module.startswith("snugfit") and (callable(member) or isinstance(member, property))
    return skip or not is_ours or name == "get_metadata_routing"


def hide_constructor(app, what, name, thing, options, signature, returns):
    return ("", None) if what == "class" and thing.__name__ in RETURNED else None


def setup(app):
    app.connect("autodoc-process-signature", hide_constructor, priority=400)  # before numpydoc's
    app.add_role("backticks", backticks)
    app.config.default_role = "backticks"
    app.connect("missing-reference", leave_unlinked)
    app.connect("autodoc-skip-member", skip_others_members)
