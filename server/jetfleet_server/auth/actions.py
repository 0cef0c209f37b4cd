"""What every operator action has in common: the role, the hold after a restore, the audit log and the transaction."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sqlalchemy.exc import OperationalError
from sqlmodel import Session

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import printable
from jetfleet_protocol.wording import some
from jetfleet_server.core.config import Config
from jetfleet_server.core.errors import Conflict, Forbidden
from jetfleet_server.schemas.auth import ROLES, Role
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.database import Database
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.auth import AuditEntry, OperatorToken
from jetfleet_server.store.tables.base import Fleet

MAX_LOGGED_CHARS = 1000
STORAGE_ERRORS = (OSError, OperationalError)


@dataclass(frozen=True)
class Resources:
    """The parts of the running server that every feature may use."""

    config: Config
    database: Database
    authority: Authority
    files: Files
    wake_controller: Callable[[], None]


@dataclass
class Action:
    """One request of an operator. The API or the dashboard makes it, and a service function carries it out."""

    server: Resources
    token: OperatorToken
    request: str = ""  # this and the next three are for the audit log
    detail: str = ""
    address: str = ""
    success_status: int = 200
    logged: bool = False
    _summary: str = ""
    _models: set[str] | None = None
    _devices: set[str] = field(default_factory=set)

    @property
    def who(self) -> str:
        return self.token.name

    def to(self, summary: str, models: Iterable[str] | None = None, devices: Iterable[str] = ()) -> "Action":
        """Say what the action is to do, for the audit log.

        `models` are all that it can affect, by name or reference. Without them it concerns more than models, and a
        token that is limited to some is refused.
        """
        self._summary, self._devices = summary, set(devices)
        self._models = None if models is None else {model.strip().partition(":")[0] for model in models}
        return self

    def reaches(self, devices: Iterable[str]) -> None:
        """Add the devices that its selector has turned out to match."""
        self._devices.update(devices)

    def also_affects(self, models: Iterable[str]) -> None:
        """Add the models that it has turned out to move as well, and refuse a token that does not cover them."""
        if self._models is not None:
            self._models.update(models)
        self.require("operator")

    def require(self, role: Role) -> None:
        if ROLES.index(self.token.role) < ROLES.index(role):
            raise Forbidden(f"This needs the role {role}, and {self.who} has {self.token.role}.", "Ask an admin.")
        if (own := self.token.models) and (self._models is None or not self._models <= set(own)):
            raise Forbidden(
                f"{self.who}'s token is limited to {some(own)}, and this request concerns more.", "Ask an admin."
            )

    @contextmanager
    def transaction(self, role: Role = "operator", while_held: bool = False) -> Iterator[Session]:
        """Run an audited action in one transaction, and wake the controller once it is committed."""
        with self.audited(role, while_held), self.server.database.write() as session:
            yield session
        self.server.wake_controller()

    @contextmanager
    def audited(self, role: Role = "operator", while_held: bool = False) -> Iterator[None]:
        """Check the role and the hold, and log the action with its outcome, also when it is refused.

        The entry is committed before the action is tried, so that no change lacks one.
        """
        request, detail = self.request[:MAX_LOGGED_CHARS], self.detail[:MAX_LOGGED_CHARS]
        entry = AuditEntry(who=self.who, address=self.address, action=request, detail=detail)
        entry.summary = printable(self._summary)[:MAX_LOGGED_CHARS]
        self.logged = True
        self._store(entry)
        try:
            self.require(role)
            if not while_held:
                with self.server.database.read() as session:
                    require_not_held(session)
            yield
            entry.status = self.success_status
        except Exception as error:
            entry.status = status_of(error)
            raise
        finally:
            with suppress(OperationalError):
                self._store(entry)

    def _store(self, entry: AuditEntry) -> None:
        entry.subjects = subjects_text(self._devices, self._models or ())
        with self.server.database.write() as session:
            session.add(entry)


def subjects_text(devices: Collection[str], models: Collection[str]) -> str:
    names = [*(f"device:{name[:64]}" for name in devices), *(f"model:{name[:64]}" for name in models)]
    return printable(f" {' '.join(sorted(names))} ")


def on(selectors: Iterable[str]) -> str:
    """Name a selection in an action's summary."""
    return f"on {','.join(selectors) or 'all devices'}"


def require_not_held(session: Session) -> None:
    if session.get_one(Fleet, 1).held:
        raise Conflict(
            "The server was restored from a backup, and refuses changes until an admin ends the hold.",
            "Run `jetfleet recovery show`.",
        )


def status_of(error: Exception) -> int:
    """Return the HTTP status that a request gets for this error."""
    if isinstance(error, JetfleetError):
        return getattr(error, "status", 422)
    return 507 if isinstance(error, STORAGE_ERRORS) else 500
