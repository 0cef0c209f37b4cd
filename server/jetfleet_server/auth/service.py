"""Operator actions on operators' tokens and the audit log, and signing browsers in and out."""

from sqlmodel import col, select

from jetfleet_server.auth import storage
from jetfleet_server.auth.actions import Action
from jetfleet_server.schemas.auth import AuditView, OperatorRequest, OperatorView
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.auth import AuditEntry, OperatorToken


def create_operator(action: Action, request: OperatorRequest) -> OperatorView:
    with action.transaction("admin", while_held=True) as session:
        return storage.add_operator(session, request)


def revoke_operator(action: Action, name: str) -> None:
    with action.transaction("admin", while_held=True) as session:
        storage.end_operator(session, name)


def list_operators(action: Action) -> list[OperatorView]:
    action.require("admin")
    with action.server.database.read() as session:
        tokens = session.exec(select(OperatorToken).order_by(col(OperatorToken.created_at)))
        return [OperatorView(**token.model_dump()) for token in tokens]


def audit_log(action: Action, who: str | None, limit: int) -> list[AuditView]:
    action.require("admin")
    query = select(AuditEntry).order_by(col(AuditEntry.id).desc()).limit(limit)
    with action.server.database.read() as session:
        entries = session.exec(query.where(AuditEntry.who == who) if who else query).all()
        return [AuditView(**entry.model_dump()) for entry in reversed(entries)]


def create_sign_in_link(action: Action) -> str:
    """Any role may make one, since the browser gets no more rights than the token has."""
    with action.server.database.write() as session:
        secret = storage.open_browser_session(session, action.token, is_link=True)
    return f"{action.server.config.dashboard}/sign-in/{secret}"


def sign_in_with_token(database: Database, secret: str) -> str:
    """Return the secret for the browser's cookie."""
    with database.read() as session:  # a wrong token must not take the writers' lock
        token = storage.operator_with(session, secret)
    with database.write() as session:
        return storage.open_browser_session(session, token)


def sign_in_with_link(database: Database, link: str) -> str:
    """Use up the link, and return the secret for the browser's cookie."""
    with database.write() as session:
        token = storage.operator_in_browser(session, link, is_link=True)
        storage.close_browser_session(session, link)
        return storage.open_browser_session(session, token)


def sign_out(database: Database, cookie: str) -> None:
    with database.write() as session:
        storage.close_browser_session(session, cookie)
