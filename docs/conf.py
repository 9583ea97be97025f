"""Sphinx's settings. `make docs` builds the site, which needs no network to build or to read."""

import shutil
import sys
from pathlib import Path

import snugfit

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "_sphinx"))
shutil.rmtree(HERE / "reference" / "api", ignore_errors=True)  # autosummary leaves old pages there

project = "snugfit"
release = snugfit.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "command_reference",
    "python_reference",
    "root_links",
    "wrapped_output",
]
exclude_patterns = ["_sphinx"]
templates_path = ["_sphinx/templates"]
myst_heading_anchors = 4
smartquotes = False  # which would turn --flag into a dash

autodoc_typehints = "none"  # the docstrings give the types in words
numpydoc_show_class_members = False
# On macOS and Windows, Plan.html and plan.html would be one file.
autosummary_filename_map = {
    f"snugfit.nn.{name}": f"snugfit.nn.{name}-class" for name in ("Estimate", "Plan", "Watch")
}

html_theme = "furo"
html_title = f"snugfit {release}"
html_static_path = ["_sphinx/static"]
html_css_files = ["site.css"]
html_search_scorer = str(HERE / "_sphinx" / "scorer.js")
html_show_copyright = html_copy_source = False
