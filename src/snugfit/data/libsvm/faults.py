"""Error messages for the LIBSVM lines that the parser refuses."""

import re

from snugfit.data.chunks import MAX_LINE_BYTES, NOT_TEXT
from snugfit.data.libsvm.parser import ParseFault
from snugfit.data.names import quoted
from snugfit.data.source import MAX_INDEX

LINE_TOO_LONG = (
    f"the line is longer than the limit of {MAX_LINE_BYTES // 2**20}MiB. "
    "Check that this is LIBSVM text with one row on each line."
)
_FORM = "A line reads: label index:value index:value ..."


def describe(fault: ParseFault, text: bytes, detail: int) -> str:
    """The cause and the way out. `detail` is as `parse` returns it."""
    if fault == ParseFault.REPEATED_INDEX:
        return f"index {detail} appears twice. Keep one entry, or add the two up."
    raw_word = re.split(rb"[ \t\r\n]", text[detail : detail + 40])[0]
    word = raw_word.decode(errors="replace")
    if b"\0" in text[detail : detail + 4096] or "\N{REPLACEMENT CHARACTER}" in word:
        return f"this is not UTF-8 text. Save it as UTF-8. {NOT_TEXT}"
    word = quoted(word)
    if fault == ParseFault.INDEX_TOO_LARGE:
        return (
            f"the index in {word} is past the limit of {MAX_INDEX:,}. "
            "Hash or renumber the features into a smaller range."
        )
    if fault == ParseFault.VALUE:
        return (
            f"the value in {word} is not a finite number. "
            "Write one such as 0.5 or 1e-3, or leave the entry out to mean 0."
        )
    if fault == ParseFault.LABEL:
        return (
            f"the label {word} is not a finite number. {_FORM} Start any other line with #. "
            "If this is a table, name its column of labels with --target."
        )
    return f"{word} is not an index:value pair with a whole index of 0 or more. {_FORM}"
