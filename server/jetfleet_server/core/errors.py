"""Refusals that have an HTTP status of their own. Any other JetfleetError is a 422."""

from jetfleet_protocol.errors import JetfleetError


class Denied(JetfleetError):
    status = 401


class Forbidden(JetfleetError):
    status = 403


class NotFound(JetfleetError):
    status = 404


class Conflict(JetfleetError):
    status = 409


class TooMany(JetfleetError):
    status = 429


class ClientGone(JetfleetError):
    status = 499  # only the audit log sees it


class Unreachable(JetfleetError):
    status = 503
