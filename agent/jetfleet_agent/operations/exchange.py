"""The files through which the agent and the root helper talk.

The two may be of different releases, so fields may be added, but never changed or removed.
"""

from pathlib import Path

from jetfleet_agent.rules.operations import Progress
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name
from jetfleet_protocol.storage import write_atomically


class HelperRequest(Value):
    """Says only when. What is to be done, the helper reads from the signed document and from agent.toml."""

    operation: Name | None = None  # with none, it just takes note of the document
    run: bool = False  # or else only install
    serving: tuple[str, ...] = ()  # the models that must serve again after an upgrade


class Heartbeat(Value):
    """Written in each turn of the agent's loop while an upgrade is under way."""

    version: str
    pid: int
    at: float  # by the monotonic clock, which all processes share
    connected: bool  # the server has answered it
    serving: tuple[str, ...]


class Journal:
    """The helper's records, which the agent can read but not change. They are what makes an operation run only once."""

    def __init__(self, helper_dir: Path) -> None:
        self._folder = helper_dir

    def read(self, operation: str) -> Progress | None:
        try:
            return Progress.model_validate_json((self._folder / f"{operation}.operation").read_bytes())
        except FileNotFoundError:
            return None

    def write(self, operation: str, progress: Progress) -> Progress:
        write_atomically(self._folder / f"{operation}.operation", progress.model_dump_json().encode(), 0o640)
        return progress

    def forget(self, operation: str) -> None:
        (self._folder / f"{operation}.operation").unlink()

    def everything(self) -> dict[str, Progress]:
        return {path.stem: found for path in self._folder.glob("*.operation") if (found := self.read(path.stem))}


def publish(path: Path, value: Value) -> None:
    """Replace a file in run/, which is in memory."""
    (draft := path.with_name(f".{path.name}")).write_text(value.model_dump_json())
    draft.replace(path)
