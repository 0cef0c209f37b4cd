"""Operators: their tokens and roles, their browsers, and the log of what they change. Only digests are stored."""

import hashlib
import secrets
from datetime import timedelta

from sqlmodel import Session, col, select

from jetfleet_server.access_schemas import ROLES, AuditView, OperatorRequest, OperatorView
from jetfleet_server.errors import Conflict, Denied, Forbidden, NotFound
from jetfleet_server.store.revocations import DIGEST_CHARS, OPERATOR, add_revocations
from jetfleet_server.store.tables import AuditEntry, OperatorToken, Visit, now

LINK_LASTS = timedelta(hours=1)
VISIT_LASTS = timedelta(days=14)


def digest_of_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_operator(session: Session, request: OperatorRequest) -> OperatorView:
    if any(token.name == request.name for token in _valid_tokens(session)):
        raise Conflict(
            f"There is already an operator called {request.name}.", "Revoke it first, or choose another name."
        )
    secret = f"jfo_{secrets.token_urlsafe(32)}"
    expires_at = None if request.expires_in_s is None else now() + timedelta(seconds=request.expires_in_s)
    token = OperatorToken(digest=digest_of_secret(secret), name=request.name, role=request.role, expires_at=expires_at)
    session.add(token)
    return OperatorView(token=secret, **token.model_dump())


def list_operators(session: Session) -> list[OperatorView]:
    tokens = session.exec(select(OperatorToken).order_by(col(OperatorToken.created_at)))
    return [OperatorView(**token.model_dump()) for token in tokens]


def revoke_operator(session: Session, name: str, even_the_last: bool = False) -> None:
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


def require_role(token: OperatorToken, role: str) -> None:
    if ROLES.index(token.role) < ROLES.index(role):
        raise Forbidden(f"This needs the role {role}, and {token.name} has {token.role}.", "Ask an admin.")


def open_visit(session: Session, token: OperatorToken, is_link: bool = False) -> str:
    """The secret for a browser's cookie, or for a link that is exchanged for one."""
    secret, expires_at = secrets.token_urlsafe(32), now() + (LINK_LASTS if is_link else VISIT_LASTS)
    session.add(Visit(digest=digest_of_secret(secret), token=token.digest, is_link=is_link, expires_at=expires_at))
    return secret


def visitor(session: Session, secret: str, is_link: bool = False) -> OperatorToken:
    """A visit ends with its token."""
    visit = session.get(Visit, digest_of_secret(secret))
    if visit is None or visit.is_link != is_link or visit.expires_at < now():
        raise Denied("That link has been used, or is over an hour old.", "`jetfleet dashboard` prints a new one.")
    return _valid(session.get(OperatorToken, visit.token))


def close_visit(session: Session, secret: str) -> None:
    if visit := session.get(Visit, digest_of_secret(secret)):
        session.delete(visit)


def audit_log(session: Session, who: str | None, limit: int) -> list[AuditView]:
    query = select(AuditEntry).order_by(col(AuditEntry.id).desc()).limit(limit)
    entries = session.exec(query.where(AuditEntry.who == who) if who else query).all()
    return [AuditView(**entry.model_dump()) for entry in reversed(entries)]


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
