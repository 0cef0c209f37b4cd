"""A form that was sent: proof that it came from our own page, its values, and doing it only once."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.api.context import Server, Services, action_of
from jetfleet_server.dashboard.rendering import done
from jetfleet_server.dashboard.sign_in import SignedIn, Visitor, require_key, require_own_page

REPEAT_S = 5
T = TypeVar("T")


class Fields:
    """The values that were filled in. An empty one counts as not given."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = {name: text for name, value in values.items() if (text := str(value).strip()) and name != "key"}

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if self[name]}

    def read(self, parse: Callable[[str], T], **fields: str) -> dict[str, T]:
        """Parse those that are given. Each keyword is the name to return one under."""
        try:
            return {key: parse(self[name]) for key, name in fields.items() if self[name]}
        except ValueError as error:
            raise JetfleetError(str(error)) from None

    def listed(self, name: str) -> list[str]:
        return [part.strip() for part in self[name].split(",") if part.strip()]

    @property
    def selection(self) -> dict[str, Any]:
        return {"select": [self["select"]] if self["select"] else [], **self.given("allow_empty")}


class Sent(Fields):
    def __init__(self, request: Request, server: Services, visitor: Visitor, values: Mapping[str, object]) -> None:
        super().__init__(values)
        require_key(visitor, str(values.get("key", "")))
        detail = " ".join(f"{name}={value}" for name, value in self.values.items() if name != "then")
        self.request, self.server, self.action = request, server, action_of(request, server, visitor.token, detail)

    def done(self, notice: str, then: str = "") -> Response:
        return done(self.request, then or self["then"], notice)


async def _sent(request: Request, server: Server, visitor: SignedIn) -> Sent:
    require_own_page(request)
    return Sent(request, server, visitor, await request.form())


Form = Annotated[Sent, Depends(_sent)]


class _Latest:
    def __init__(self) -> None:
        self.lock, self.form, self.at, self.response = threading.Lock(), ("", {"": ""}), 0.0, Response()


_latest: dict[str, _Latest] = {}  # by operator's token


def once(route: Callable[..., Response]) -> Callable[..., Response]:
    """Give the same answer to a form that repeats an operator's last one within seconds, as after a double click."""

    @wraps(route)
    def guarded(form: Sent, **more: Any) -> Response:
        latest, this = _latest.setdefault(form.action.token.digest, _Latest()), (form.action.request, form.values)
        with latest.lock:
            if latest.form != this or time.monotonic() - latest.at > REPEAT_S:
                latest.response = route(form=form, **more)
                latest.form, latest.at = this, time.monotonic()
            return latest.response

    return guarded
