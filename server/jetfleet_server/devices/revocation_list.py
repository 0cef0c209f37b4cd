"""Send each device the signed list of revocations, until it reports that it holds that list."""

import time
from typing import NamedTuple

from sqlmodel import Session, col, func, select

from jetfleet_protocol.messages import Revocations
from jetfleet_protocol.signing import public_key_text, short_digest, sign
from jetfleet_server.mqtt.gateway import Gateway
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.changes import Follower, Ids, among, united
from jetfleet_server.store.tables.devices import ONLINE, Device, Revocation

FIRST_PATIENCE_S, LONGEST_PATIENCE_S = 4.0, 3600.0
BYTES_PER_S = 1000  # to one device, so that a long list that keeps changing takes little of its link
BYTES_A_TURN = 1 << 20


class Sent(NamedTuple):
    what: tuple[str | None, str]  # the connection and the digest
    at: float
    patience_s: float


class RevocationSender:
    def __init__(self, gateway: Gateway, authority: Authority, changed: Follower) -> None:
        self._changed, self._count = changed, -1
        self._behind: Ids = None  # the devices that may lack the list
        self._gateway, self._authority = gateway, authority
        self._signed: tuple[int, dict[str, bytes]] = (-1, {})  # for so many entries, by key
        self._sent: dict[str, Sent] = {}

    def send_due(self, session: Session) -> None:
        self._behind = united(self._behind, self._changed.take())
        count, signed = self._lists(session)
        if count != self._count:
            self._count, self._behind = count, None
        digests, now, room = {key: short_digest(each) for key, each in signed.items()}, time.monotonic(), BYTES_A_TURN
        newest = digests[public_key_text(self._authority.signing_key)]
        # An agent that is too old to keep the list reports NULL, which NOT IN never matches.
        differs = col(Device.revocations).not_in([newest] if count else [newest, ""])
        query = select(Device.id, Device.session, Device.trusted_keys, Device.revocations).where(ONLINE, differs)
        rows = session.exec(query.where(among(Device.id, self._behind))).all()
        self._behind = {row[0] for row in rows}
        for name, connection, trusted, held in rows:
            key = public_key_text(self._authority.key_for(trusted))
            what, last = (connection, digests[key]), self._sent.get(name)
            repeat = last if last and last.what == what else None
            pause_s = max(len(signed[key]) / BYTES_PER_S, repeat.patience_s if repeat else 0)
            if held == digests[key] or (last and now - last.at < pause_s):
                continue
            self._sent[name] = Sent(
                what, now, min(LONGEST_PATIENCE_S, 2 * repeat.patience_s) if repeat else FIRST_PATIENCE_S
            )
            self._gateway.send_encoded(name, Revocations.kind, signed[key], bulk=True)
            if (room := room - len(signed[key])) <= 0:
                return

    def send_now(self, session: Session, device: Device) -> None:
        signed = self._lists(session)[1][public_key_text(self._authority.key_for(device.trusted_keys))]
        self._gateway.send_encoded(device.id, Revocations.kind, signed)

    def _lists(self, session: Session) -> tuple[int, dict[str, bytes]]:
        known = self._signed
        if known[0] != session.exec(select(func.count()).select_from(Revocation)).one():
            entries = sorted(session.exec(select(Revocation.entry)))
            lines, keys = "\n".join(entries).encode(), self._authority.signing_keys
            known = self._signed = len(entries), {public_key_text(key): sign(key, Revocations(), lines) for key in keys}
        return known
