"""Fields that several requests have."""

from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field, StringConstraints, model_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.program import one_line, printable

# Any constraint makes pydantic refuse text that is not valid Unicode.
Selectors = Annotated[tuple[Annotated[str, StringConstraints(min_length=0)], ...], Field(max_length=64)]
Note = Annotated[str, StringConstraints(max_length=500), AfterValidator(lambda text: printable(one_line(text)))]


class Period(Value):
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    @model_validator(mode="after")
    def _in_order(self) -> "Period":
        if any(moment and not 1970 <= moment.year < 9000 for moment in (self.since, self.until)):
            raise ValueError("a time must lie between the years 1970 and 9000")
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is later than until")
        return self
