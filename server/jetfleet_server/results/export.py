"""Results as CSV, for the terminal and the dashboard alike."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from jetfleet_protocol.program import printable
from jetfleet_server.schemas.results import RecordView

COLUMNS = (
    *("time", "device", "stream", "sequence", "type", "job", "frame", "model", "version", "engine", "latency_ms"),
    *("item", "label", "score", "x1", "y1", "x2", "y2", "outputs"),
    *("requests", "errors", "p50_ms", "p95_ms", "p99_ms", "decoded", "classes", "unreported", "frames", "skipped"),
    *("backlog", "ignored", "error", "output", "keypoints", "corners", "id"),
)


def as_csv(found: Iterable[RecordView]) -> Iterator[str]:
    """Give one row for each prediction. The byte order mark tells Excel that it is UTF-8."""
    yield "\ufeff" + _line(COLUMNS)
    for result in found:
        values = result.model_dump(mode="json")
        for prediction in [each for each in _listed(values.get("predictions")) if isinstance(each, dict)] or [{}]:
            corners = dict(zip(("x1", "y1", "x2", "y2"), _listed(prediction.get("box")), strict=False))
            row = prediction | corners | values
            row["outputs"] = values.get("outputs") if values.get("predictions") is None else None
            yield _line(_cell(row.get(column)) for column in COLUMNS)


def _listed(value: object) -> list[Any]:
    """Return a list, whatever a device has sent in its place."""
    return value if isinstance(value, list) else []


def _cell(value: Any) -> Any:
    """Format a cell, and quote text that a spreadsheet would run as a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return printable(
            f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1].isspace() else value
        )
    return value


def _line(cells: Iterable[object]) -> str:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue()
