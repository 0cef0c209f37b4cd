"""Decode answers, and shape them into result records."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import lines_of
from jetfleet_client import Answer, Result, wire
from jetfleet_client.answer import decode
from jetfleet_client.vision.decoder import Found
from jetfleet_client.vision.geometry import Size, input_size, place
from jetfleet_client.vision.settings import Table
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.tensors import Tensors

Record = dict[str, Any]


class Asked(NamedTuple):
    """What a request was, as far as decoding its answer needs. For arrays there is only the first input's shape."""

    shape: tuple[int, ...]
    size: Size | None = None  # of the picture
    threshold: float | None = None
    table: Table | None = None  # the output that the GPU replaced with its candidates


def asked_in(notes: Mapping[str, Any] | None, shape: Sequence[int]) -> Asked:
    """Read the notes that the serving process keeps with a copy of an answer."""
    asked = Asked(tuple(shape), **notes or {})
    return asked._replace(size=asked.size and (asked.size[0], asked.size[1]), table=asked.table and Table(*asked.table))


def found_in(manifest: Manifest, outputs: Tensors, asked: Asked, infinite: Container[str] | None = None) -> list[Found]:
    task = manifest.task.plain().with_threshold(asked.threshold)
    settings = task.preprocessing
    placement = place(asked.size, settings) if asked.size and settings else None
    size = input_size(asked.shape, settings) if settings and not placement else None
    return decode(task, outputs, infinite, placement, asked.table, size)


def labels_of(manifest: Manifest, cache: Cache) -> list[str]:
    return lines_of(cache.path(manifest.task.labels)) if manifest.task.labels else []


def predicted(answer: Answer) -> Record:
    times = {"before_ms": round(answer.before_ms, 3), "after_ms": round(answer.after_ms, 3)}
    return record_of(answer, answer.output_layout, answer.to_dict()["predictions"]) | times


def record_of(answer: Answer | Result, layout: wire.Layout, predictions: list[Record] | None) -> Record:
    return {
        "type": "inference",
        "model": answer.model,
        "version": answer.version,
        "engine": answer.engine,
        "latency_ms": round(answer.latency_ms, 3),
        "predictions": predictions,
        "outputs": {name: {"dtype": dtype, "shape": shape} for name, dtype, shape in layout},
    }


def filtered(record: Record, min_score: float | None) -> Record | None:
    """Drop predictions under the score, and return None if none is left. Raw tensors have no score, and always pass."""
    if min_score is None or record["predictions"] is None:
        return record
    kept = [prediction for prediction in record["predictions"] if prediction["score"] >= min_score]
    return record | {"predictions": kept} if kept else None
