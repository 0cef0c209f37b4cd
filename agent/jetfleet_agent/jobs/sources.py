"""What every source of frames has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from jetfleet_agent.answers.local_inference import Pixels
from jetfleet_agent.jobs.progress import Done
from jetfleet_protocol.errors import JetfleetError

MAX_FRAME_BYTES = 32 << 20
TIMEOUT_S = 10


class Frame(NamedTuple):
    content: bytes | Pixels | JetfleetError
    name: str | None = None
    done: Done | None = None  # stored with its result; a live frame has none


class NotAFrame(JetfleetError):
    """A file that does not claim to be a picture or an array. It gets its error, and the job is not failing."""


class Ended(Exception):
    """A video file has no more frames."""


class Source(ABC):
    live = True  # a frame that is not taken in its turn is gone
    backlog = ignored = skipped = 0

    @abstractmethod
    def frames(self) -> Iterator[Frame]:
        """Yield the frames of this turn. A file's frame comes again unless the caller goes on to the next."""

    @abstractmethod
    def close(self) -> None: ...
