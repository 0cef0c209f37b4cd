"""Ed25519 signatures over a message's raw bytes, so that a device need not trust the broker."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from jetfleet_protocol.encoding import Message, MessageT, decode, encode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import SHORT

SIGNATURE_BYTES = 64


def public_key_text(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def sign(key: Ed25519PrivateKey, message: Message, attachment: bytes = b"") -> bytes:
    body = encode(message, attachment)
    return key.sign(_signed_bytes(message.kind, body)) + body


def verify(trusted_keys: Iterable[str], schema: type[MessageT], payload: bytes) -> tuple[MessageT, bytes]:
    signature, body = payload[:SIGNATURE_BYTES], payload[SIGNATURE_BYTES:]
    for key in trusted_keys:
        with suppress(InvalidSignature):
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(signature, _signed_bytes(schema.kind, body))
            return decode(schema, body)
    raise BadMessage(f"A {schema.kind} message was not signed by a trusted key.")


def short_digest(signed: bytes) -> str:
    return hashlib.sha256(signed).hexdigest()[:SHORT] if signed else ""


def _signed_bytes(kind: str, body: bytes) -> bytes:
    # The kind is signed too, or one sort of message could be passed off as another.
    return f"jetfleet {kind}\n".encode() + body
