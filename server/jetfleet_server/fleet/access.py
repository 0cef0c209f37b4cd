"""Enrolment. The database holds only the digests of its tokens."""

import secrets
from datetime import timedelta

from sqlmodel import Session, select

from jetfleet_protocol.enrolment import EnrolmentRequest
from jetfleet_server.errors import Conflict, Denied
from jetfleet_server.fleet.devices import checked_labels, get_device
from jetfleet_server.fleet.operators import digest_of_secret
from jetfleet_server.schemas import TokenRequest
from jetfleet_server.store.authority import Authority, certifies, requested_key
from jetfleet_server.store.tables import Device, EnrolmentGrant, RevokedCertificate, now


def create_grant(session: Session, request: TokenRequest) -> tuple[str, EnrolmentGrant]:
    secret = secrets.token_urlsafe(24)
    grant = EnrolmentGrant(
        digest=digest_of_secret(secret),
        labels=checked_labels(request.labels),
        uses_left=request.uses,
        replaces=request.replaces and get_device(session, request.replaces).id,
        expires_at=now() + timedelta(seconds=request.expires_in_s),
    )
    session.add(grant)
    return secret, grant


def enrol(session: Session, authority: Authority, request: EnrolmentRequest) -> tuple[Device, str | None]:
    """The device, and, if it takes the place of an earlier one, whether that is "online" or "offline"."""
    grant = session.get(EnrolmentGrant, digest_of_secret(request.secret))
    renew = "Make a new one with `jetfleet token create`."
    if grant is None:
        raise Denied("The server does not know this enrolment token.", renew)
    key = requested_key(request.signing_request)
    device = _returning_device(session, grant, request)
    if device and certifies(device.certificate, key):
        return device, None  # the answer to its last try was lost
    if grant.expires_at < now():
        raise Denied(f"This enrolment token expired on {grant.expires_at:%Y-%m-%d at %H:%M} UTC.", renew)
    if grant.uses_left < 1:
        raise Denied("This enrolment token is used up.", f"{renew} --uses lets it serve several devices.")
    grant.uses_left -= 1
    replaced = None if device is None else "online" if device.online else "offline"
    if device is None:
        device = Device(id=request.device, labels={}, certificate="")
    else:
        _require_right_to_replace(device, grant, request)
        session.add(RevokedCertificate(certificate=device.certificate))
        device.session = device.report_json = device.fingerprint = None
        device.held_epoch = device.held_generation = 0
    device.labels, device.unsettled = grant.labels | device.labels, True
    device.serial, device.certificate = request.serial, authority.issue(device.id, key)
    session.add(device)
    return device, replaced


def _returning_device(session: Session, grant: EnrolmentGrant, request: EnrolmentRequest) -> Device | None:
    """A reflashed module is known by its serial, whatever it would call itself now."""
    if grant.replaces:
        return get_device(session, grant.replaces)
    same_module = request.serial and session.exec(select(Device).where(Device.serial == request.serial)).first()
    return same_module if same_module and not request.id_was_chosen else session.get(Device, request.device)


def _require_right_to_replace(device: Device, grant: EnrolmentGrant, request: EnrolmentRequest) -> None:
    if grant.replaces or (request.serial and request.serial == device.serial and not device.online):
        return
    raise Conflict(
        f"A device called {device.id} is already enrolled{' and online' if device.online else ''}.",
        f"Choose another id with --id, or take its place with `jetfleet token create --replace {device.id}`.",
    )
