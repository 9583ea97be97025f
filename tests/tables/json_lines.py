"""A reader that snugfit does not have, to show that one file and one line add a format."""

import itertools
import json

import pyarrow as pa

from snugfit.data.tables.reader import TableReader


class JsonLinesReader(TableReader):
    def __init__(self, file):
        self.name, self._file = file.name, file
        with file.open() as lines:
            self.columns = list(json.loads(lines.readline()))

    def lazy_batches(self, columns, job):
        names, done = [self.columns[column] for column in columns], 0
        with self._file.open() as lines:
            while rows := list(map(json.loads, itertools.islice(lines, 150))):
                batch = pa.RecordBatch.from_pylist(rows).select(names)
                yield from self.split_arrow_batch(batch, done, lines.tell() / self._file.size)
                done += len(rows)
