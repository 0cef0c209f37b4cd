"""Operator actions on operators' tokens and the audit log, and signing browsers in and out."""

from sqlmodel import col, select

from jetfleet_server.auth import storage
from jetfleet_server.auth.actions import Action
from jetfleet_server.schemas.auth import AuditFilter, AuditView, OperatorRequest, OperatorView, RenewalRequest
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.auth import AuditEntry, OperatorToken


def create_operator(action: Action, request: OperatorRequest) -> OperatorView:
    limit = f", limited to {', '.join(request.models)}" * bool(request.models)
    action.to(f"Make a token for {request.name} with the role {request.role}{limit}", request.models)
    with action.transaction("admin", while_held=True) as session:
        return storage.add_operator(session, request)


def renew_operator(action: Action, name: str, request: RenewalRequest) -> OperatorView:
    with action.to(f"Renew the token of {name}").transaction("admin", while_held=True) as session:
        return storage.renew_operator(session, name, request)


def revoke_operator(action: Action, name: str) -> None:
    with action.to(f"Revoke the token of {name}").transaction("admin", while_held=True) as session:
        storage.end_operator(session, name)


def list_operators(action: Action) -> list[OperatorView]:
    action.require("admin")
    with action.server.database.read() as session:
        tokens = session.exec(select(OperatorToken).order_by(col(OperatorToken.created_at)))
        return [OperatorView(**token.model_dump()) for token in tokens]


def audit_log(action: Action, wanted: AuditFilter) -> list[AuditView]:
    action.require("admin")
    query = select(AuditEntry).order_by(col(AuditEntry.id).desc()).limit(wanted.limit)
    if wanted.who:
        query = query.where(AuditEntry.who == wanted.who)
    if wanted.since:
        query = query.where(AuditEntry.time >= wanted.since)
    if wanted.until:
        query = query.where(AuditEntry.time <= wanted.until)
    for kind, name in (("device", wanted.device), ("model", wanted.model)):
        if name:
            query = query.where(col(AuditEntry.subjects).contains(f" {kind}:{name} ", autoescape=True))
    with action.server.database.read() as session:
        return [AuditView(**entry.model_dump()) for entry in reversed(session.exec(query).all())]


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
