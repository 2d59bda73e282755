"""Tables as Markdown, which reads well in a terminal and pastes into a report."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate


def table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return tabulate(rows, headings, "github", disable_numparse=True)
