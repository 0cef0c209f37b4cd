"""Enrolment. The database holds only the digests of its tokens."""

import re
import secrets
from contextlib import suppress
from datetime import timedelta

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from sqlmodel import Session, select

from jetfleet_protocol.enrolment import ENROL_PATH, EnrolmentRequest, EnrolmentResponse, Identity
from jetfleet_protocol.messages import SHORT
from jetfleet_protocol.names import NAME_PATTERN
from jetfleet_protocol.signing import public_key_text
from jetfleet_server.auth.actions import Resources, require_not_held, subjects_text
from jetfleet_server.auth.storage import digest_of_secret
from jetfleet_server.core.errors import Conflict, Denied, NotFound
from jetfleet_server.devices import history
from jetfleet_server.devices.disconnects import Disconnects
from jetfleet_server.devices.revocation import revoke_certificates
from jetfleet_server.devices.rules.history import ENROLMENT
from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.devices.storage import checked_labels, facts, get_device, select_ids
from jetfleet_server.schemas.devices import TokenRequest
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.certificates import key_of, requested_key
from jetfleet_server.store.database import Database
from jetfleet_server.store.revocations import DIGEST_CHARS, TOKEN, add_revocations
from jetfleet_server.store.tables.auth import AuditEntry
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.devices import Device, EnrolmentGrant

RENEW = "Make a new one with `jetfleet token create`."


def create_grant(session: Session, request: TokenRequest) -> tuple[str, EnrolmentGrant]:
    secret, places = secrets.token_urlsafe(24), 1
    if request.replaces and _is_id(request.replaces):
        get_device(session, request.replaces)
    elif request.replaces:
        places = len(select_ids(session, [request.replaces]))
    grant = EnrolmentGrant(
        digest=digest_of_secret(secret),
        labels=checked_labels(request.labels),
        uses_left=request.uses or places,
        replaces=request.replaces,
        expires_at=now() + timedelta(seconds=request.expires_in_s),
    )
    session.add(grant)
    return secret, grant


def find_grant(session: Session, secret: str) -> EnrolmentGrant:
    if grant := session.get(EnrolmentGrant, digest_of_secret(secret)):
        return grant
    raise Denied("The server does not know this enrolment token.", RENEW)


def revoke_grant(session: Session, grant_id: str) -> None:
    if not (grant := next((grant for grant in session.exec(select(EnrolmentGrant)) if grant.id == grant_id), None)):
        raise NotFound(f"There is no enrolment token {grant_id!r}.", "`jetfleet token list` shows their ids.")
    grant.expires_at = min(grant.expires_at, now())
    add_revocations(session, TOKEN, [grant.digest[:DIGEST_CHARS]])


def signer_of(session: Session, device_id: str, signed: bytes, signature: str) -> Device:
    device = session.get(Device, device_id)
    with suppress(InvalidSignature, ValueError):
        if device and device.certificate and not device.revoked_at:
            key_of(device.certificate).verify(bytes.fromhex(signature), signed, ec.ECDSA(hashes.SHA256()))
            return device
    raise Denied("That is not signed by an enrolled device.", "Enrol it again, with --force.")


def note_clone(database: Database, device_id: str, serial: str) -> None:
    text = (
        f"A copy of its card runs on the module with serial {serial}. There, run `sudo systemd/install "
        "--token TOKEN --force`; "
        f"if the card was moved, with a token from `jetfleet token create --replace {device_id}`."
    )
    with database.write() as session:
        get_device(session, device_id).note_fault("cloned", text)


def enrol_device(
    server: Resources, disconnects: Disconnects, request: EnrolmentRequest, address: str
) -> EnrolmentResponse:
    """Give a device its certificate, and disconnect the one whose place it takes."""
    with server.database.write() as session:
        device, replaced = enrol(session, server.authority, request)
        detail = f"with token {find_grant(session, request.secret).id}" + ", replacing the earlier board" * replaced
        entry = AuditEntry(who=device.id, address=address, action=f"POST {ENROL_PATH}", detail=detail, status=200)
        entry.summary, entry.subjects = f"Enrol {device.id} {detail}", subjects_text([device.id], ())
        session.add(entry)
    if replaced:
        disconnects.update()
        disconnects.evict(device.id)  # it may be connected even though it looks offline
    identity = Identity(
        device=device.id,
        trusted_keys=(public_key_text(server.authority.key_for(device.trusted_keys)),),
        endpoints=server.config.endpoints_for(device.id),
        urls=server.config.urls,
    )
    server.wake_controller()
    return EnrolmentResponse(identity=identity, certificate=device.certificate, authority=server.authority.certificate)


def require_known_token(database: Database, secret: str) -> None:
    """Refuse a wrong token without taking the writers' lock."""
    with database.read() as session:
        require_not_held(session)
        find_grant(session, secret)


def enrol(session: Session, authority: Authority, request: EnrolmentRequest) -> tuple[Device, bool]:
    """Return the device, and whether it takes the place of an earlier one."""
    grant = find_grant(session, request.secret)
    key = requested_key(request.signing_request)
    device = _returning_device(session, grant, request)
    if device and device.certificate and not device.revoked_at and key_of(device.certificate) == key:
        return device, False  # the answer to its last try was lost
    if grant.expires_at < now():
        raise Denied(f"This enrolment token expired on {grant.expires_at:%Y-%m-%d at %H:%M} UTC.", RENEW)
    if grant.uses_left < 1:
        raise Denied("This enrolment token is used up.", f"{RENEW} --uses lets it serve several devices.")
    grant.uses_left -= 1
    replaced = device is not None
    if device is None:
        device = Device(id=request.device, labels={}, certificate="")
    else:
        _require_right_to_replace(device, grant, request)
        revoke_certificates(session, device)
        history.record_report(session, device.id, device.report(), None)
        device.ahead_epoch, device.ahead_json, device.runs, device.faults = None, None, [], {}
        device.session = device.report_json = device.fingerprint = None
        device.usable, device.serving = True, {}
        device.held_epoch = device.held_generation = 0
    labels, device.labels, device.unsettled = device.labels, grant.labels | device.labels, True
    device.serial, device.certificate = request.serial, authority.issue(device.id, key)
    device.trusted_keys = [public_key_text(authority.signing_key)[:SHORT]]
    session.add(device)
    session.flush()
    history.record(session, device.id, ENROLMENT, "", "board replaced" if replaced else "enrolled", f"token {grant.id}")
    history.record_labels(session, device.id, labels, device.labels, f"token {grant.id}")
    return device, replaced


def _returning_device(session: Session, grant: EnrolmentGrant, request: EnrolmentRequest) -> Device | None:
    """Find the device that this one would replace.

    A reflashed module is known by its serial number, whatever its id.
    """
    if grant.replaces and _is_id(grant.replaces):
        return get_device(session, grant.replaces)
    if request.serial and not request.id_was_chosen:
        same_module = session.exec(select(Device).where(Device.serial == request.serial)).all()
        if same_module:
            return max(same_module, key=lambda device: _selects(grant, device))
    return session.get(Device, request.device)


def _is_id(replaces: str) -> bool:
    return bool(re.fullmatch(NAME_PATTERN, replaces))


def _selects(grant: EnrolmentGrant, device: Device) -> bool:
    return bool(grant.replaces and not _is_id(grant.replaces) and matches(parse(grant.replaces), facts(device)))


def _require_right_to_replace(device: Device, grant: EnrolmentGrant, request: EnrolmentRequest) -> None:
    if device.revoked_at or not device.certificate:
        why = "was revoked" if device.revoked_at else "has a certificate that this restored server cannot withdraw"
        raise Conflict(f"{device.id} {why}, so its id cannot be used again.", "Choose another with --id.")
    # A serial number is no secret, so it only tells apart the devices that the token was made for.
    is_meant = request.id_was_chosen or (request.serial and request.serial == device.serial)
    if grant.replaces == device.id or (_selects(grant, device) and is_meant and not device.online):
        return
    raise Conflict(
        f"A device called {device.id} is already enrolled{' and online' if device.online else ''}.",
        f"Choose another id with --id, or take its place with `jetfleet token create --replace {device.id}`.",
    )
