"""The helper's own copy of the server's keys, which only documents signed with those keys can change."""

from contextlib import suppress
from pathlib import Path

from jetfleet_agent.helper import untrusted
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.enrolment import Identity
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Desired, Position
from jetfleet_protocol.signing import verify
from jetfleet_protocol.storage import write_atomically

MOST_KEY_CHANGES = 256


class Known(Value):
    device: str
    keys: tuple[str, ...]
    position: Position = Position(0, 0)  # of the latest document that it has seen


def current_document(helper_dir: Path, layout: Layout) -> Desired | None:
    """Return the device's document, unless it is forged, another device's, or older than one that was seen before.

    The first call, which the installer makes, takes the keys from the enrolment.
    """
    if (path := helper_dir / "trust.json").exists():
        known = stored = Known.model_validate_json(path.read_bytes())
    elif enrolment := untrusted.read(layout.identity / "identity.json"):
        identity, stored = Identity.model_validate_json(enrolment), None
        known = Known(device=identity.device, keys=identity.trusted_keys)
    else:
        return None
    changes = sorted(layout.key_changes.glob("*"))[:MOST_KEY_CHANGES]
    while later := [d for each in changes if (d := _verified(known, each)) and d.position > known.position]:
        known = _after(known, min(later, key=lambda document: document.position))
    if document := _verified(known, layout.desired):
        known = _after(known, document)
    if known != stored:
        write_atomically(path, known.model_dump_json().encode(), 0o600)
    return document


def _verified(known: Known, path: Path) -> Desired | None:
    with suppress(BadMessage):
        document, _ = verify(known.keys, Desired, untrusted.read(path))
        if document.device == known.device and document.position >= known.position:
            return document
    return None


def _after(known: Known, document: Desired) -> Known:
    keys = document.trust.trusted_keys if document.trust else known.keys
    return Known(device=known.device, keys=keys, position=document.position)
