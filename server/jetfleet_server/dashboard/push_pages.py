"""Push a model, and try a picture on a device."""

import base64
import io
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from jetfleet_client.vision.drawing import draw
from jetfleet_client.vision.tasks import TASKS
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.images import open_image
from jetfleet_protocol.manifest import Resize
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.storage import BLOCK_BYTES
from jetfleet_server.api.context import Server
from jetfleet_server.api.models import while_connected
from jetfleet_server.dashboard.forms import Sent
from jetfleet_server.dashboard.rendering import page
from jetfleet_server.dashboard.sign_in import SignedIn
from jetfleet_server.dashboard.uploads import received
from jetfleet_server.devices.service import infer
from jetfleet_server.modelfiles.description import describe_version
from jetfleet_server.models.gathering import Gathered
from jetfleet_server.models.service import admit_upload, push_model
from jetfleet_server.schemas.accuracy import ScoringProgress
from jetfleet_server.schemas.models import PushRequest

router = APIRouter()

SETTINGS = (
    "name",
    "from",
    "task",
    "precision",
    "size",
    "resize",
    "color",
    "scale",
    "mean",
    "std",
    "threshold",
    "overlap",
)
CHOICES = {"tasks": ("yolo", *TASKS), "resizes": get_args(Resize)}
ANSWER_TIMEOUT_S = 60
SHOWN_SIDE = 1280


@router.get("/push")
def push_page(request: Request, base: str = "") -> Response:
    return page(request, "push", base=base, pushed=None, **CHOICES)


@router.get("/push/progress")
def push_progress(server: Server) -> ScoringProgress:
    return server.pushes.progress()


@router.post("/push")
async def push_form(request: Request, server: Server, visitor: SignedIn) -> Response:
    async with received(request, server, visitor) as (form, folder):
        gathered = Gathered()
        wanted = await run_in_threadpool(_request, gathered, form, folder)
        for sha256, path in gathered.paths.items():
            await server.files.receive(sha256, path.stat().st_size, _blocks(path))
        pushed = await while_connected(request, partial(push_model, form.action, server.pushes, wanted))
    return page(request, "push", base="", pushed=pushed, **CHOICES)


@router.post("/try")
async def try_form(request: Request, server: Server, visitor: SignedIn) -> Response:
    async with received(request, server, visitor) as (form, folder):
        if not (path := _only(folder / "picture")):
            raise JetfleetError("No picture is chosen.", "Choose a JPEG or PNG.")
        content, model = path.read_bytes(), checked_name(form["model"], "model name")
    picture = await run_in_threadpool(open_image, io.BytesIO(content), path.name, "Choose a JPEG or PNG.")
    answer = await infer(form.action, server.requests, form["device"], model, content, ANSWER_TIMEOUT_S, False)
    return page(request, "try", answer=answer, drawn=await run_in_threadpool(_drawn, picture, answer))


def _request(gathered: Gathered, form: Sent, folder: Path) -> PushRequest:
    files, samples = sorted((folder / "model").glob("*")), folder / "samples"
    graphs = [path for path in files if path.suffix.lower() == ".onnx"] or files
    if len(graphs) > 1:
        raise JetfleetError("Several models are chosen.", "Choose one ONNX file, with any files that belong beside it.")
    if not (graphs or form["from"]):
        raise JetfleetError("No model is chosen.", "Choose an ONNX file, or a version to take everything from.")
    if not (form["name"] or form["from"]):
        raise JetfleetError("The model has no name.", "Fill in the name.")
    paths = {
        "model": next(iter(graphs), None),
        "labels": _only(folder / "labels"),
        "test_set": _only(folder / "test_set"),
    }
    paths["samples"] = _only(samples) or (samples if samples.exists() else None)
    name, model, description, _ = describe_version(form.given(*SETTINGS) | paths, None)
    admit_upload(form.action, [name, description.base])
    return gathered.request(name, model, description, form["note"])


def _only(folder: Path) -> Path | None:
    return found[0] if len(found := list(folder.glob("*"))) == 1 else None


async def _blocks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while block := await run_in_threadpool(file.read, BLOCK_BYTES):
            yield block


def _drawn(picture: Any, answer: dict[str, Any]) -> str:
    if answer.get("predictions") is None:
        raise JetfleetError("The model gives raw tensors, so there is nothing to draw.", "Push it with a task.")
    try:
        image = draw(picture, answer["predictions"])
    except (LookupError, TypeError, ValueError):
        raise JetfleetError("The device's answer cannot be drawn.", "`jetfleet infer --json` shows it.") from None
    image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
