"""How a message becomes bytes: one line of JSON, then an optional binary attachment."""

import hashlib
import json
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.textfiles import describe

PROTOCOL_VERSION = 1
MAX_JSON_BYTES = 1 << 20
MAX_ATTACHMENT_BYTES = 16 << 20
MAX_PACKET_BYTES = MAX_JSON_BYTES + MAX_ATTACHMENT_BYTES + 1024


class Value(BaseModel):
    """An immutable value that ignores the fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Message(Value):
    """A value that has an MQTT topic of its own, ending in `kind`."""

    kind: ClassVar[str]
    v: int = PROTOCOL_VERSION


MessageT = TypeVar("MessageT", bound=Message)


def encode(message: Message, attachment: bytes = b"") -> bytes:
    line = message.model_dump_json(exclude_none=True).encode()
    _check_size(message.kind, len(line), len(attachment))
    return line + b"\n" + attachment if attachment else line


def decode(schema: type[MessageT], payload: bytes) -> tuple[MessageT, bytes]:
    line, _, attachment = payload.partition(b"\n")
    _check_size(schema.kind, len(line), len(attachment))
    try:
        message = schema.model_validate_json(line)
    except ValidationError as error:
        raise BadMessage(f"Malformed {schema.kind} message: {describe(error)}.") from None
    if message.v != PROTOCOL_VERSION:
        raise BadMessage(
            f"A {schema.kind} message uses protocol version {message.v}; this release speaks {PROTOCOL_VERSION}.",
            "Upgrade jetfleet here.",
        )
    return message, attachment


def _check_size(kind: str, json_bytes: int, attachment_bytes: int) -> None:
    if json_bytes > MAX_JSON_BYTES or attachment_bytes > MAX_ATTACHMENT_BYTES:
        raise BadMessage(
            f"The {kind} message is too large.",
            f"The limits are {MAX_JSON_BYTES >> 20} MiB of JSON and {MAX_ATTACHMENT_BYTES >> 20} MiB of data.",
        )


def digest_of(*parts: Any) -> str:
    """A digest that stays the same when a later release adds a field with a default."""

    def plain(value: BaseModel) -> dict[str, Any]:
        return value.model_dump(mode="json", exclude_defaults=True)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()
