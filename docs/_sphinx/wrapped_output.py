"""Marks the `text` blocks whose long lines are sentences, so that the style sheet wraps them."""

from docutils import nodes

COLUMNS = 100  # that fit on a page


def mark(app, tree):
    for block in tree.findall(nodes.literal_block):
        long = [line for line in block.astext().splitlines() if len(line) > COLUMNS]
        is_aligned = any("  " in line.strip() for line in long)
        if block.get("language") == "text" and long and not is_aligned:
            block["classes"].append("wrapped")


def setup(app):
    app.connect("doctree-read", mark)
