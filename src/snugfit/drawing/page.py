"""A page without scripts or links, and its parts."""

from collections.abc import Iterable
from html import escape
from importlib import resources

from snugfit.runtime.files import PathLike, write_atomically


def write_sections(title: str, sections: Iterable[str], out: PathLike) -> None:
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>snugfit: {escape(title)}</title>
<style>{resources.files(__package__).joinpath("page.css").read_text()}</style></head>
<body><h1>{escape(title)}</h1><main>{"".join(sections)}</main></body></html>
"""
    with write_atomically(out) as file:
        file.write(page.encode(errors="replace"))


def section(title: str, caption: str, body: str, kind: str = "") -> str:
    """The body is HTML already."""
    head = f"<h2>{escape(title)}</h2><p>{escape(caption)}</p>"
    return f'<section class="{kind}">{head}{body}</section>\n'


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def bar(share: float) -> str:
    return f'<div class="bar{" down" * int(share < 0)}" style="width:{abs(share):.1%}"></div>'


def signed_bar(share: float) -> str:
    """From the middle, to the left if it is negative."""
    style = f"width:{abs(share) / 2:.1%};margin-left:{(1 + min(share, 0)) / 2:.1%}"
    return f'<div class="bar{" down" * int(share < 0)}" style="{style}"></div>'
