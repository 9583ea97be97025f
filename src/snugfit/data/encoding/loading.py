"""Loading the kernels that read tables, before any buffer is sized."""

import numpy as np
import pyarrow as pa

from snugfit.data.encoding import texts
from snugfit.data.encoding.assembly import RowEncoder
from snugfit.data.encoding.keys import Tokens
from snugfit.data.encoding.moments import RunningMoments
from snugfit.data.encoding.profiles import Vocabulary
from snugfit.data.encoding.schema import CellRules, Encoding, Field, Target
from snugfit.data.encoding.sketches import HyperLogLog
from snugfit.data.encoding.values import ParsedFields
from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.cells import as_texts
from snugfit.data.tables.numbers import short_numbers
from snugfit.data.tables.row_scanner import CsvSyntax, last_row_end, lines_in, split_rows
from snugfit.runtime.job import Job


def load_kernels(job: Job, input_bytes: float, *, learning: bool, text: bool) -> None:
    """`text`: the source may be delimited text."""
    rules, cells, no_fields = (
        CellRules([""], keep_case=False),
        pa.array(["a", ""]),
        np.empty(0, int),
    )
    with job.loading_kernels(input_bytes):
        if text:
            syntax, nothing = CsvSyntax(0, True, True), np.frombuffer(b"", np.uint8)
            spans = np.empty((0, 0), np.uint32)
            last_row_end(b"", syntax)
            lines_in(b"")
            split_rows(
                nothing,
                syntax,
                nothing,
                np.empty(0, np.uint32),
                (spans, spans, no_fields, nothing.copy()),
            )
        texts.words(cells, rules)
        short_numbers(as_texts(cells), CellFormat())
        encoder = RowEncoder(
            Encoding([], [], Target(Field("", ""), [], []), rules, None, None, None)
        )
        tokens, numbers = Tokens.of_matrix(np.empty((0, 1), np.uint64), no_fields), np.empty((0, 1))
        keyed = encoder.features_of(tokens).reshape(0, 1)
        encoder.rows(ParsedFields(encoder.kinds, keyed, numbers, numbers, []), keyed)
        if learning:
            encoder.features_of_codes(keyed.view(np.uint32), np.empty(0, bool), keyed.ravel())
            tokens = Tokens.of_matrix(np.ones((1, 1), np.uint64), np.zeros(1, int))
            Vocabulary(1).add(tokens, cells.take)
            HyperLogLog(1).add(tokens)
            RunningMoments(0).add(numbers, no_fields, np.empty(0, np.uint8))
