"""The root of every error that a person is meant to read."""


class JetfleetError(Exception):
    """A refusal or failure, with what caused it and what to do about it."""

    code = "refused"  # for scripts

    def __init__(self, cause: str, remedy: str = "", code: str | None = None) -> None:
        super().__init__((cause + remedy if cause.endswith("\n") else f"{cause} {remedy}").strip())
        self.cause = cause
        self.remedy = remedy
        self.code = code or self.code


class BadMessage(JetfleetError):
    """Bytes from the network that are malformed, forged or out of date."""
