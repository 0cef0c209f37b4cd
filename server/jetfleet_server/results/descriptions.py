"""Describe a result in one line, for the terminal and the dashboard alike."""

import json
from collections.abc import Mapping
from typing import Any

from jetfleet_protocol.manifest import format_shape
from jetfleet_protocol.status import time_around
from jetfleet_protocol.wording import counted

MAX_RESULT_CHARS = 400


def result_model(body: Mapping[str, Any]) -> str:
    return ":".join(str(body[key]) for key in ("model", "version") if key in body)[:MAX_RESULT_CHARS]


def result_text(body: Mapping[str, Any]) -> str:
    """Describe a result in one line, whatever a device has sent."""
    try:
        text = _result_text(body)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        text = json.dumps(body)
    origin = " ".join(str(body[key]) for key in ("job", "frame") if key in body)
    return (f"{origin}: {text}" if origin else text)[:MAX_RESULT_CHARS]


def _result_text(body: Mapping[str, Any]) -> str:
    if body.get("type") == "summary":
        latency = f", median {body['p50_ms']} ms, p99 {body.get('p99_ms')} ms" if "p50_ms" in body else ""
        latency += time_around(body.get("before_ms"), body.get("after_ms"))
        classes = ", ".join(f"{count} {label}" for label, count in list(body.get("classes", {}).items())[:3])
        text = f"{counted(body['requests'], 'request')}, {counted(body['errors'], 'error')}{latency}"
        text += f"; in {body.get('decoded')} of them: {classes}" if classes else ""
    elif body.get("type") == "job":
        text = f"{body.get('frames')} frames, {body.get('skipped')} skipped, {body.get('errors')} errors"
        text += "".join(f", {body[key]} {key}" for key in ("backlog", "ignored") if body.get(key))
    elif body.get("type") == "error":
        text = str(body["error"])
    elif body.get("predictions") is not None:
        text = ", ".join(f"{p['label']} {p['score']:.2f}" for p in body["predictions"][:3]) or "nothing found"
    else:
        text = ", ".join(
            f"{name} {t.get('values') or format_shape(t['shape'])}" for name, t in body.get("outputs", {}).items()
        )
    return text
