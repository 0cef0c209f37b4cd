"""Moving devices to a new signing key, CA or address, through their documents."""

from sqlmodel import Session, select, update

from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.enrolment import Trust
from jetfleet_protocol.messages import SHORT
from jetfleet_protocol.signing import public_key_text
from jetfleet_server.core.config import Config
from jetfleet_server.devices.storage import all_devices
from jetfleet_server.store import certificates
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.tables.base import Fleet
from jetfleet_server.store.tables.devices import ENROLLED, Device


def trust_for(device: Device, authority: Authority, config: Config) -> Trust:
    """Say whom a device should trust.

    It keeps the key that signs this document until one with the newest has reached it.
    """
    keys = dict.fromkeys([authority.signing_key, authority.key_for(device.trusted_keys)])
    return Trust(
        trusted_keys=tuple(map(public_key_text, keys)),
        endpoints=config.endpoints_for(device.id),
        urls=config.urls,
        authority=authority.certificate,
        certificate=device.certificate or None if device.earlier_certificates else None,
    )


def follow_settings(session: Session, authority: Authority, config: Config) -> None:
    """At each start: give every device a new document if what it is told has changed."""
    fleet = session.get_one(Fleet, 1)
    told = digest_of(
        trust_for(Device(id="", labels={}, certificate=""), authority, config), config.telemetry_interval_s
    )
    if told == fleet.settings_digest:
        return
    fleet.settings_digest, fleet.telemetry_interval_s = told, config.telemetry_interval_s
    session.exec(update(Device).values(generation=Device.generation + 1))
    for device in session.exec(select(Device).where(ENROLLED, Device.certificate != "")):
        if not authority.issued_last(device.certificate):
            device.earlier_certificates += device.certificate
            device.certificate = authority.issue(device.id, certificates.key_of(device.certificate))


def devices_behind(session: Session, authority: Authority, config: Config) -> list[str]:
    """Devices that would be cut off if the older keys, CAs and addresses went now."""
    behind = []
    for device in all_devices(session):
        report, trust = device.report(), trust_for(device, authority, config)
        has_certificate = bool(device.certificate) and authority.issued_last(device.certificate)
        if not (
            has_certificate and len(trust.trusted_keys) == 1 and report and report.trust == digest_of(trust)[:SHORT]
        ):
            behind.append(device.id)
    return behind
