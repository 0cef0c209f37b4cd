"""Outputs with a row for each cell of the picture, of which few are worth decoding.

`candidates` is the reference for the kernel that picks those rows on the GPU.
"""

from typing import NamedTuple

import numpy as np

from jetfleet_client.vision.settings import LEAST_SCORE, Array, Table


class Rows(NamedTuple):
    table: Table
    numbers: Array  # of each row in the whole output, rising
    values: Array

    @property
    def scores(self) -> Array:
        first = self.table.first_score
        scores = self.values[:, first : self.table.end_score]
        return scores * self.values[:, first - 1 : first] if self.table.objectness else scores


def all_rows(output: Array, table: Table) -> Rows:
    """Read one item of the batch."""
    values = np.asarray(output.T if table.transposed else output, np.float32)
    return Rows(table, np.arange(len(values)), values)


def candidates(output: Array, table: Table, threshold: float) -> Rows:
    """Keep the rows in which some class reaches the threshold."""
    rows = all_rows(output, table)
    numbers = np.flatnonzero(rows.scores.max(axis=1) >= np.float32(max(threshold, LEAST_SCORE)))
    return Rows(table, numbers, rows.values[numbers])


def from_kernel(written: Array, table: Table) -> Rows:
    """Read what the kernel wrote: a row that starts with the count, then each row after its number, in any order."""
    rows = written[1 : 1 + written[0, :1].view(np.int32)[0]]
    rows = rows[rows[:, 0].argsort()]
    return Rows(table, rows[:, 0].astype(np.intp), rows[:, 1:])
