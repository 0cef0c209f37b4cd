"""Operators' tokens and browser sessions. Only the digests of their secrets are stored."""

import hashlib
import secrets
from datetime import timedelta

from sqlmodel import Session, col, select

from jetfleet_server.core.errors import Conflict, Denied, NotFound
from jetfleet_server.schemas.auth import OperatorRequest, OperatorView
from jetfleet_server.store.revocations import DIGEST_CHARS, OPERATOR, add_revocations
from jetfleet_server.store.tables.auth import BrowserSession, OperatorToken
from jetfleet_server.store.tables.base import now

LINK_LASTS = timedelta(hours=1)
SESSION_LASTS = timedelta(days=14)


def digest_of_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add_operator(session: Session, request: OperatorRequest) -> OperatorView:
    if any(token.name == request.name for token in _valid_tokens(session)):
        raise Conflict(
            f"There is already an operator called {request.name}.", "Revoke it first, or choose another name."
        )
    secret = f"jfo_{secrets.token_urlsafe(32)}"
    expires_at = None if request.expires_in_s is None else now() + timedelta(seconds=request.expires_in_s)
    token = OperatorToken(digest=digest_of_secret(secret), name=request.name, role=request.role, expires_at=expires_at)
    session.add(token)
    return OperatorView(token=secret, **token.model_dump())


def end_operator(session: Session, name: str, even_the_last: bool = False) -> None:
    valid = _valid_tokens(session)
    if not (token := next((token for token in valid if token.name == name), None)):
        raise NotFound(f"There is no valid token called {name!r}.", "`jetfleet operator list` shows them.")
    if [other for other in valid if other.role == "admin"] == [token] and not even_the_last:
        raise Conflict(
            f"{name} is the last admin.", "Make another first: `jetfleet operator create NAME --role admin`."
        )
    token.revoked_at = now()
    add_revocations(session, OPERATOR, [token.digest[:DIGEST_CHARS]])


def void_operator_tokens(session: Session) -> None:
    for token in _valid_tokens(session):
        token.revoked_at = now()


def operator_with(session: Session, secret: str) -> OperatorToken:
    return _valid(session.get(OperatorToken, digest_of_secret(secret)))


def open_browser_session(session: Session, token: OperatorToken, is_link: bool = False) -> str:
    """Return the secret for a browser's cookie, or for a link that is exchanged for one."""
    secret, expires_at = secrets.token_urlsafe(32), now() + (LINK_LASTS if is_link else SESSION_LASTS)
    session.add(
        BrowserSession(digest=digest_of_secret(secret), token=token.digest, is_link=is_link, expires_at=expires_at)
    )
    return secret


def operator_in_browser(session: Session, secret: str, is_link: bool = False) -> OperatorToken:
    """Return the token that a cookie or link was made with. A browser's session ends when that token does."""
    visit = session.get(BrowserSession, digest_of_secret(secret))
    if visit is None or visit.is_link != is_link or visit.expires_at < now():
        raise Denied("That link has been used, or is over an hour old.", "`jetfleet dashboard` prints a new one.")
    return _valid(session.get(OperatorToken, visit.token))


def close_browser_session(session: Session, secret: str) -> None:
    if visit := session.get(BrowserSession, digest_of_secret(secret)):
        session.delete(visit)


def _valid(token: OperatorToken | None) -> OperatorToken:
    renew = "An admin makes a new one with `jetfleet operator create`; on the server, `jetfleet server admin` does."
    if token is None:
        raise Denied("The server does not know this operator token.", "Run `jetfleet login` with one that it issued.")
    if token.revoked_at:
        raise Denied(f"This operator token was revoked on {token.revoked_at:%Y-%m-%d at %H:%M} UTC.", renew)
    if token.expires_at and token.expires_at < now():
        raise Denied(f"This operator token expired on {token.expires_at:%Y-%m-%d at %H:%M} UTC.", renew)
    return token


def _valid_tokens(session: Session) -> list[OperatorToken]:
    tokens = session.exec(select(OperatorToken).where(col(OperatorToken.revoked_at).is_(None)))
    return [token for token in tokens if token.expires_at is None or token.expires_at >= now()]
