"""Operators' tokens and browser sessions. Only the digests of their secrets are stored."""

import hashlib
import secrets
from datetime import timedelta

from sqlmodel import Session, col, select

from jetfleet_server.core.errors import Conflict, Denied, NotFound
from jetfleet_server.schemas.auth import LONGEST_S, OperatorRequest, OperatorView, RenewalRequest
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
            f"There is already an operator called {request.name}.", "Renew or revoke it, or choose another name."
        )
    return _issue(session, request)


def renew_operator(session: Session, name: str, request: RenewalRequest) -> OperatorView:
    """Make a second token with the same name and rights, and let the earlier ones run out."""
    tokens = select(OperatorToken).where(OperatorToken.name == name).order_by(col(OperatorToken.created_at))
    if not (found := session.exec(tokens).all()) or (last := found[-1]).revoked_at:
        raise NotFound(f"There is no token called {name!r}, or it is revoked.", "`jetfleet operator list` shows them.")
    lasted_s = min(LONGEST_S, (last.expires_at - last.created_at).total_seconds()) if last.expires_at else None
    rights = last.model_dump(include={"name", "role", "models"})
    end = now() + timedelta(seconds=request.overlap_s)
    for token in found:
        token.expires_at = min(token.expires_at or end, end)
    return _issue(session, OperatorRequest(**rights, expires_in_s=request.expires_in_s or lasted_s))


def _issue(session: Session, request: OperatorRequest) -> OperatorView:
    secret = f"jfo_{secrets.token_urlsafe(32)}"
    expires_at = None if request.expires_in_s is None else now() + timedelta(seconds=request.expires_in_s)
    rights = request.model_dump(mode="json", exclude={"expires_in_s"})
    token = OperatorToken(digest=digest_of_secret(secret), expires_at=expires_at, **rights)
    session.add(token)
    return OperatorView(token=secret, **token.model_dump())


def end_operator(session: Session, name: str, even_the_last: bool = False) -> None:
    valid = _valid_tokens(session)
    if not (own := [token for token in valid if token.name == name]):
        raise NotFound(f"There is no valid token called {name!r}.", "`jetfleet operator list` shows them.")
    if {other.name for other in valid if other.role == "admin"} == {name} and not even_the_last:
        raise Conflict(
            f"{name} is the last admin.", "Make another first: `jetfleet operator create NAME --role admin`."
        )
    for token in own:
        token.revoked_at = now()
    add_revocations(session, OPERATOR, [token.digest[:DIGEST_CHARS] for token in own])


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
