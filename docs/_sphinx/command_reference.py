"""Appends a section for each command to reference/commands.md, from the command's own help."""

import inspect
import re
from collections import defaultdict

import typer.main

from snugfit.cli.app import app as snugfit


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


def section(name, command):
    shown = [each for each in command.params if not each.hidden]
    arguments = [each for each in shown if each.param_type_name == "argument"]
    usage = [spelling(each) if each.required else f"[{spelling(each)}]" for each in arguments]
    yield f"\n## {name}\n\n{escaped(inspect.cleandoc(command.help))}\n"
    yield f"```text\n{' '.join(['snugfit', name, '[OPTIONS]', *usage])}\n```"
    panels = defaultdict(list)
    for each in shown:
        panels[each.rich_help_panel or "Arguments and options"].append(row(each))
    for title, rows in panels.items():
        yield from (f"\n**{title}**\n", "| Name | Meaning |", "|---|---|", *rows)


def append_commands(app, name, source):
    if name == "reference/commands":
        commands = typer.main.get_command(snugfit).commands
        source[0] += "\n".join(line for each in commands.items() for line in section(*each))


def setup(app):
    app.connect("source-read", append_commands)
