"""python -m tests.fuzzing TARGET SECONDS: mutated input for the parsers that are snugfit's own.

Run it with NUMBA_BOUNDSCHECK=1, and a NUMBA_CACHE_DIR of its own. Each target takes a seeded
generator and a folder, and raises if its parser misreads, or fails without a message for the user.
"""

import csv
import io
import math
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

import snugfit
from snugfit.data.encoding.texts import trimmed
from snugfit.data.libsvm import faults
from snugfit.data.libsvm.parser import ParseBuffers, ParseFault, parse
from snugfit.data.source import MAX_INDEX
from snugfit.data.store.format import HEADER, RECORD, TRAILER
from snugfit.data.tables.cell_format import CellError, CellFormat
from snugfit.data.tables.date_formats import day_comes_first
from snugfit.data.tables.dates import parse_dates
from snugfit.data.tables.numbers import parse_numbers
from snugfit.data.tables.row_scanner import CsvSyntax, last_row_end, split_rows
from tests.helpers import labelled, read_all

_MARKS = [
    *" \t\r\n,;:|.-+#eE\"'/%()$0019\0\ufeff\u2212\u0663\u00b2",
    "\r\n",
    '""',
    "qid:",
    "nan",
    "9" * 20,
]
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_DATE_FORMS = ["%Y-%m-%d %H:%M", "%d/%m/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%a, %d %b %Y %H:%M GMT"]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 4, 12])):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choices(
            [b"", rng.choice(_MARKS).encode(), rng.randbytes(1), data[other : other + 30]],
            [3, 8, 1, 2],
        )[0]
        data[at : at + rng.choice([0, 0, 1, 1, 5])] = new
    return bytes(data)


def _number(rng):
    size = rng.gauss(0, 1) * 10.0 ** rng.choice([0, 0, 3, rng.randint(-320, 300)])
    return rng.choice([repr(size), f"{size:.3g}", f"{size:.20e}", str(rng.randint(0, 9))])


def libsvm(rng, _folder):
    """Against a regular expression and Python's own `float`."""
    lines = (
        " ".join([_number(rng), *(f"{k}:{_number(rng)}" for k in rng.sample(range(99), width))])
        for width in rng.choices([0, 1, 3, 20], k=rng.randint(0, 4))
    )
    text = mutated(rng, "\n".join(lines).encode()) + b"\n"
    out = ParseBuffers.for_text(len(text))
    rows, whole_lines, fault, detail = parse(np.frombuffer(text, np.uint8), MAX_INDEX, out)
    expected, bad_line = _libsvm_by_rule(text)
    assert (None if fault == ParseFault.NONE else whole_lines) == bad_line, text
    assert fault == ParseFault.NONE or faults.describe(fault, text, detail)
    found = [
        (repr(label), dict(zip(out.indices[a:b].tolist(), out.values[a:b].tolist(), strict=True)))
        for label, a, b in zip(
            out.labels[:rows].tolist(), out.offsets, out.offsets[1:], strict=False
        )
    ]
    assert found == expected, text


def _libsvm_by_rule(text):
    rows = []
    for number, line in enumerate(re.split("\r\n|\r|\n", text.decode("latin-1"))):
        if not (words := re.findall("[^ \t]+", line.partition("#")[0])):
            continue
        label = float(words.pop(0)) if re.fullmatch(_NUMBER, words[0]) else math.nan
        words = words[bool(words and re.fullmatch("(?ai)qid:[0-9]+", words[0])) :]
        pairs = [re.fullmatch(f"([0-9]+):({_NUMBER})", word) for word in words]
        row = {int(pair[1]): float(pair[2]) for pair in filter(None, pairs)}
        is_finite = not any(map(math.isinf, [label, *row.values()]))
        if len(row) < len(words) or not is_finite or max(row, default=0) > MAX_INDEX:
            return rows, number
        rows.append((repr(label), row))
    return rows, None


def parse_date(text, spelling):
    return parse_dates(trimmed(pa.array([text])), spelling).item()


def parse_number(text, spelling):
    return parse_numbers(trimmed(pa.array([text])), spelling)[0].item()


def cells(rng, _folder):
    """A clean cell gives the value that it was written from, and any other a value or a message."""
    moment = datetime(1970, 1, 1) + timedelta(hours=rng.randrange(800_000))
    amount = round(rng.gauss(0, 10 ** rng.randint(0, 9)), 2)
    english = f"{amount:,.2f}"
    german = english.translate(str.maketrans(",.", ".,"))
    for read, text, mark, value in [
        (parse_date, moment.strftime(rng.choice(_DATE_FORMS)), ".", moment),
        (parse_date, str(round((moment - datetime(1899, 12, 30)) / timedelta(1), 6)), ".", moment),
        (parse_number, english, ".", amount),
        (parse_number, german, ",", amount),
    ]:
        assert read(text, CellFormat(mark, day_first=True)) == value, text
        text = mutated(rng, text.encode()).decode(errors="replace")
        day_comes_first(text)
        with suppress(CellError):
            read(text, CellFormat(rng.choice([None, mark]), rng.choice([None, True, False])))


def tables(rng, folder):
    """Rows and cells are those of the `csv` module. A mutated file is read, or refused."""
    separator, text = rng.choice(",;\t|"), io.StringIO()
    writer = csv.writer(
        text, delimiter=separator, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    )
    writer.writerow(["size", "day", "note", "y"])
    ends, count = [text.tell()], rng.randint(2, 30)
    for k in range(count):
        note = "n" + "".join(rng.choices(["a b", '"', "\n", separator, "x"], k=rng.randint(0, 3)))
        writer.writerow([f"{rng.gauss(0, 9):.2f}", f"2024-01-{k + 1:02}", note, k % 2])
        ends.append(text.tell())
    clean = text.getvalue().encode()
    cut = rng.choice(ends) + rng.randint(0, 3)
    assert last_row_end(clean[:cut], CsvSyntax(ord(separator), True, False))[0] in ends, clean[:cut]
    assert _split(clean, separator) == list(
        csv.reader(io.StringIO(text.getvalue()), delimiter=separator)
    )
    _split(mutated(rng, clean) + b"\n", separator, rng.random() < 0.5, rng.random() < 0.2)
    (path := folder / "t.csv").write_bytes(changed := mutated(rng, clean))
    try:
        X, _ = read_all(snugfit.Dataset(path, target="y"), encode=np.zeros_like, n_jobs=1)
    except snugfit.InputError:
        assert changed != clean, clean
    else:
        assert np.isfinite(X.data).all(), changed
        assert changed != clean or X.shape[0] == count, clean


def _split(text, separator, padded=False, aligned=False):
    data, lines = np.frombuffer(text, np.uint8), len(text.splitlines())
    starts, ends, _, copy = out = (
        *np.empty((2, 4, lines), np.uint32),
        np.empty(lines, int),
        data.copy(),
    )
    syntax = CsvSyntax(ord(" " if aligned else separator), True, padded, aligned)
    rows = split_rows(data, syntax, data[:0], np.arange(4, dtype=np.uint32), out).rows
    return [
        [copy[a:b].tobytes().decode("latin-1") for a, b in zip(*x, strict=True)]
        for x in zip(starts.T[:rows], ends.T, strict=False)
    ]


def stores(rng, folder):
    """With checksums that are right, as anyone could write them."""
    path = folder / f"{(sparse := rng.random() < 0.5)}.store"
    if not path.exists():
        snugfit.convert(*labelled("signs", rows=9, features=4, sparse=sparse), out=path)
    whole = bytearray(path.read_bytes())
    start, blocks, _ = TRAILER.unpack(whole[-TRAILER.size :])
    end = start + blocks * RECORD.itemsize
    body, description = whole[:end], bytes(whole[end : -TRAILER.size])
    for _ in range(rng.randint(0, 3)):
        body[rng.randrange(rng.choice([HEADER.size, start]), end)] = rng.choice(
            b"\0\1\2\5\7\x7f\xf8\xff"
        )
    if rng.random() < 0.4:
        word = rng.choice(list(re.finditer(rb'-?[0-9]+|null|true|false|"[^"]*"', description)))
        other = rng.choice(b'0 1 -1 7 1e99 0.5 null true false [] {} "a" [[1]] ["a"]'.split())
        description = description[: word.start()] + other + description[word.end() :]
    body[start + 8 : start + 16] = xxhash.xxh3_64_intdigest(body[HEADER.size : start]).to_bytes(
        8, "little"
    )
    footer = bytes(body[start:]) + description
    trailer = TRAILER.pack(start, blocks, xxhash.xxh3_64_intdigest(footer))
    (path := folder / "mutated.store").write_bytes(body[:start] + footer + trailer)
    with suppress(snugfit.InputError, snugfit.MemoryLimitError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = rng.choice([snugfit.Ridge, snugfit.LogisticRegression])
        model(max_iter=2, n_jobs=1, memory_limit="+500MB").fit(snugfit.Dataset(path))


TARGETS = {each.__name__: each for each in (libsvm, cells, tables, stores)}

if __name__ == "__main__":
    deadline, seed, seen = time.monotonic() + float(sys.argv[2]), 0, set()
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < deadline:
            try:
                TARGETS[sys.argv[1]](random.Random(seed := seed + 1), Path(scratch))
            except Exception as error:
                if (place := str(traceback.extract_tb(error.__traceback__)[-1])) not in seen:
                    seen.add(place)
                    print(f"Seed {seed}, {place}: {error!r:.400}", flush=True)
    print(f"{sys.argv[1]}: {seed:,} inputs, and faults in {len(seen)} places")
