"""Names that end up in topics, paths and certificates, and the forms that make that safe."""

import re
from typing import Annotated

from pydantic import StringConstraints

from jetfleet_protocol.errors import JetfleetError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def checked_name(text: str, what: str) -> str:
    if not re.fullmatch(NAME_PATTERN, text):
        raise JetfleetError(
            f"{text[:80]!r} cannot be a {what}.",
            "Use up to 64 letters, digits, dots, dashes and underscores, starting with a letter or digit.",
        )
    return text
