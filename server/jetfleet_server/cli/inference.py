"""`jetfleet infer` and `jetfleet results`."""

import base64
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import format_shape
from jetfleet_protocol.names import checked_name
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.drawing import Drawing
from jetfleet_server.cli.options import AnswerLimit, AsJson, Device
from jetfleet_server.cli.output import clock, print_json, print_table, say
from jetfleet_server.schemas import RecordView

FOLLOW_INTERVAL_S = 1


def infer(
    device_id: Device,
    name: Annotated[str, typer.Argument(help="The model. Its active version answers.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, .npy or .npz.")],
    output: Annotated[Path | None, typer.Option(metavar="OUT.npz", help="Save the output tensors.")] = None,
    draw: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Save the image with the answer on it.")] = None,
    timeout: AnswerLimit = 60,
    as_json: AsJson = False,
) -> None:
    """Run one input through a model on a device."""
    drawing = Drawing(source, draw) if draw else None
    with Api() as api:
        answer = ask(api, device_id, name, source, timeout, with_tensors=output is not None)
    if output:
        output.write_bytes(base64.b64decode(answer.pop("npz")))
    if as_json:
        print_json(answer)
    else:
        print_answer(answer)
    if drawing:
        drawing.save(answer)


def ask(
    api: Api, device_id: str, name: str, source: Path, timeout_s: float, with_tensors: bool = False
) -> dict[str, Any]:
    if source.stat().st_size > MAX_ATTACHMENT_BYTES:
        raise JetfleetError(
            f"{source} is over {MAX_ATTACHMENT_BYTES >> 20} MiB.", "Send a smaller input, or compress it."
        )
    path = ("devices", device_id, "models", checked_name(name, "model name (leave the version out)"), "infer")
    query = {"tensors": with_tensors, "timeout": timeout_s}
    return api.call("POST", dict[str, Any], *path, query=query, content=source.read_bytes(), wait_s=timeout_s + 30)


def print_answer(answer: dict[str, Any]) -> None:
    say(f"{answer['model']}:{answer['version']} on {answer['device']} answered in {answer['latency_ms']:g} ms.")
    if answer.get("predictions") is None:
        rows = [(name, tensor["dtype"], format_shape(tensor["shape"])) for name, tensor in answer["outputs"].items()]
        print_table(["output", "type", "shape"], rows)
    else:
        found = [(f"{p['score']:.3f}", p["label"], *map(round, p.get("box", ()))) for p in answer["predictions"]]
        print_table(
            ["score", "label", "x1", "y1", "x2", "y2"][: len(found[0]) if found else 0], found, "It found nothing."
        )


def results(
    device: Annotated[str | None, typer.Option(metavar="ID", help="Only this device's.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many of the latest.")] = 50,
    follow: Annotated[bool, typer.Option("--follow", help="Go on printing new ones; with --json, one a line.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what devices have reported: answers to `infer`, and summaries of their applications' requests."""
    with Api() as api:
        found = api.get(list[RecordView], "results", device=device, model=model, limit=limit)
        last = 0
        while follow:
            for result in found:
                if as_json:
                    print_json(result, indent=None)
                else:
                    say("  ".join(_row(result)))
                last = result.id
            time.sleep(0 if found else FOLLOW_INTERVAL_S)
            found = api.get(list[RecordView], "results", device=device, model=model, after=last, limit=1000)
    if as_json:
        print_json(found)
    else:
        print_table(
            ["time", "device", "model", "result"], list(map(_row, found)), "No results yet. Try `jetfleet infer`."
        )


def _row(result: RecordView) -> tuple[str, ...]:
    body = result.model_extra or {}
    if body.get("type") == "summary":
        latency = f", median {body['p50_ms']} ms, p99 {body.get('p99_ms')} ms" if "p50_ms" in body else ""
        text = f"{body.get('requests')} requests, {body.get('errors')} errors{latency}"
    elif body.get("predictions") is not None:
        text = ", ".join(f"{p['label']} {p['score']:.2f}" for p in body["predictions"][:3]) or "nothing found"
    else:
        text = ", ".join(f"{name} {format_shape(tensor['shape'])}" for name, tensor in body.get("outputs", {}).items())
    return clock(result.time), result.device, f"{body.get('model')}:{body.get('version')}", text
