"""Prints rows as a table of plain text. rich would take seconds for ten thousand of them."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from ...base.text import printable


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns, leaving out those that are empty in every row."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    columns = [_padded(column) for column in zip(*lines, strict=True) if any(column[1:])]
    sys.stdout.writelines(f"{'  '.join(cells).rstrip()}\n" for cells in zip(*columns, strict=True))


def _padded(column: Sequence[str]) -> list[str]:
    lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in column]
    width = max(lengths)
    return [cell + " " * (width - length) for cell, length in zip(column, lengths, strict=True)]
