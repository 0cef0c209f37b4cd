"""`jetfleet infer`."""

import base64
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
from jetfleet_server.cli.output import note, print_json, print_table, say


def infer(
    device_id: Device,
    name: Annotated[str, typer.Argument(help="The model's name. The version that the device is serving is used.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="The input: an image, or a .npy or .npz file.")],
    output: Annotated[Path | None, typer.Option(metavar="OUT.npz", help="Save the output tensors.")] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Save the image with the predictions drawn on it.")
    ] = None,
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
        if answer.get("predictions") is None and not output:
            note("--output OUT.npz saves the values.")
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
        found = [_columns(prediction) for prediction in answer["predictions"]]
        print_table(list(found[0]) if found else [], [list(row.values()) for row in found], "It found nothing.")


def _columns(prediction: dict[str, Any]) -> dict[str, Any]:
    columns = {"output": prediction["output"]} if "output" in prediction else {}
    columns |= {"score": f"{prediction['score']:.3f}", "label": prediction["label"]}
    return columns | dict(zip(("x1", "y1", "x2", "y2"), map(round, prediction.get("box", ())), strict=False))
