"""Appends a section for each command to reference/commands.md, from the command's own help."""

import inspect
import re
from collections import defaultdict

import typer.main

from snugfit.cli.app import app as snugfit
from snugfit.cli.options import READING

GUIDES = {
    "train": "choose-a-model",
    "predict": "predict",
    "evaluate": "validate",
    "refresh": "refresh",
    "export": "export",
    "inspect": "columns",
    "convert": "cache",
    "cache": "cache",
    "estimate": "estimate-a-step",
    "doctor": "install",
    "watch": "watch-a-run",
}


def escaped(text):
    """As Markdown, in which only what stands in backticks keeps a meaning."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"([*_<\[])", r"\\\1", part) for part in parts[::2]]
    return "".join(parts)


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'VALUE'}"


def row(parameter):
    notes, default = [parameter.help or ""], parameter.default
    annotation = parameter.type_descriptor.annotation
    if choices := getattr(annotation, "__members__", None):
        notes.append(f"One of {', '.join(f'`{each.value}`' for each in choices.values())}.")
    if parameter.required:
        notes.append("Required.")
    elif isinstance(parameter.show_default, str):
        notes.append(f"Default: {parameter.show_default}.")
    elif parameter.show_default and default is not None and default is not False:
        notes.append(f"Default: `{default}`.")
    if parameter.multiple:
        notes.append("May be repeated.")
    cells = f"`{spelling(parameter)}`", escaped(" ".join(notes))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(rows):
    return "| Name | Meaning |", "|---|---|", *rows


def file_options(command):
    yield "\n## File options\n"
    yield "Every command that reads data takes these options, which say how its files are written."
    yield "snugfit works most of them out where that is clear. See [](../how-to/read-data.md).\n"
    yield from table(row(each) for each in command.params if each.name in READING)


def section(name, command):
    shown = [each for each in command.params if not each.hidden and each.name not in READING]
    arguments = [each for each in shown if each.param_type_name == "argument"]
    usage = [spelling(each) if each.required else f"[{spelling(each)}]" for each in arguments]
    yield f"\n## {name}\n\n{escaped(inspect.cleandoc(command.help))}\n"
    yield f"Guide: [](../how-to/{GUIDES[name]}.md).\n"
    yield f"```text\n{' '.join(['snugfit', name, '[OPTIONS]', *usage])}\n```"
    panels = defaultdict(list)
    for each in shown:
        panels[each.rich_help_panel or "Arguments and options"].append(row(each))
    for title, rows in panels.items():
        yield from (f"\n**{title}**\n", *table(rows))
    if any(each.name in READING for each in command.params):
        yield "\nIt also takes the [file options](#file-options)."


def append_commands(app, name, source):
    if name == "reference/commands":
        commands = typer.main.get_command(snugfit).commands
        lines = [line for each in commands.items() for line in section(*each)]
        source[0] += "\n".join([*lines, *file_options(commands["train"])])


def setup(app):
    app.connect("source-read", append_commands)
