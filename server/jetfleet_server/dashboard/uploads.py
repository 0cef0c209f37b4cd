"""Receive a form with files, straight onto the disk and only from someone who may push."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, create_form_parser
from starlette.concurrency import run_in_threadpool

from jetfleet_protocol.encoding import MAX_ATTACHMENT_BYTES
from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.api.context import Services, action_of
from jetfleet_server.dashboard.forms import Sent
from jetfleet_server.dashboard.sign_in import Visitor, require_own_page
from jetfleet_server.models.service import admit_upload
from jetfleet_server.store.files import RESERVED_BYTES

MAX_FORM_BYTES = 32 << 10
LIMITS = {"/push": 4 << 30, "/try": MAX_ATTACHMENT_BYTES}
MAX_FILES, MAX_FIELDS = 50_000, 50
PLACES = ("model", "samples", "labels", "test_set", "picture")


def limit_for(path: str) -> int:
    return LIMITS.get(path, MAX_FORM_BYTES)


@asynccontextmanager
async def received(request: Request, server: Services, visitor: Visitor) -> AsyncIterator[tuple[Sent, Path]]:
    """Yield the form, and a folder in which each of its file fields has a folder of that name."""
    require_own_page(request)
    admit_upload(action_of(request, server, visitor.token, ""))
    with server.files.scratch() as scratch:
        folder, values, count = Path(scratch), dict[str, str](), 0
        if shutil.disk_usage(folder).free < 3 * int(request.headers.get("content-length", 0)) + RESERVED_BYTES:
            raise JetfleetError("The server's disk is too full for these files.", "Free space there, and try again.")

        def take_field(field: Field) -> None:
            values[(field.field_name or b"").decode(errors="replace")] = (field.value or b"").decode(errors="replace")
            if len(values) > MAX_FIELDS:
                raise FormParserError("it has too many fields")

        def take_file(file: File) -> None:
            nonlocal count
            if (count := count + 1) > MAX_FILES:
                raise JetfleetError(f"That is over {MAX_FILES:,} files.", "Push it with `jetfleet model push`.")
            if file.file_name:
                _store(file, folder)
            file.close()

        try:
            headers = {"Content-Type": request.headers.get("content-type", "").encode()}
            parser = create_form_parser(headers, take_field, take_file, config={"UPLOAD_DIR": scratch})
            async for block in request.stream():
                await run_in_threadpool(parser.write, block)
            parser.finalize()
        except (FormParserError, ValueError) as error:
            raise JetfleetError(f"The upload cannot be read: {error}.", "Reload the page, and try again.") from None
        try:
            yield Sent(request, server, visitor, values), folder
        except JetfleetError as error:  # the operator knows the files by their own names
            for place in PLACES:
                error.cause, error.remedy = (t.replace(f"{folder / place}/", "") for t in (error.cause, error.remedy))
            raise


def _store(file: File, folder: Path) -> None:
    place, name = ((text or b"").decode(errors="replace") for text in (file.field_name, file.file_name))
    path = PurePosixPath(name.replace("\\", "/"))
    if place not in PLACES or path.is_absolute() or ".." in path.parts or not path.parts:
        raise JetfleetError(f"{name[:80]!r} cannot be the name of a file.", "Rename it.")
    if (target := folder / place / path).exists():
        raise JetfleetError(f"Two files are called {name[:80]}.", "Rename one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    file.file_object.seek(0)
    with target.open("wb") as copy:
        shutil.copyfileobj(file.file_object, copy)
