"""Routes for an outside broker."""

from typing import Annotated, Literal
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from jetfleet_protocol import topics
from jetfleet_server.api.context import Server
from jetfleet_server.fleet.operators import operator_with
from jetfleet_server.fleet.revocation import barred
from jetfleet_server.rules.topic_rights import may_use
from jetfleet_server.store.tables import Device

router, rabbitmq = APIRouter(), APIRouter()

FROM_ROUTING_KEY = str.maketrans(".*", "/+")


@router.get("/revocation-list", response_class=PlainTextResponse)
def revocation_list(server: Server) -> bytes:
    """In PEM, one for each CA."""
    with server.database.read() as session:
        return server.authority.revocation_list(barred(session)[0])


@rabbitmq.get("/rabbitmq/{question}", response_class=PlainTextResponse)
def answer_rabbitmq(
    question: Literal["user", "vhost", "resource", "topic"],
    login: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())],
    request: Request,
    server: Server,
) -> str:
    """For its HTTP authentication backend, which gives an operator's token as the password."""
    asked = dict(parse_qsl(request.url.query, keep_blank_values=True))
    identity = asked.get("username", "")
    with server.database.read() as session:
        operator_with(session, login.password)
        revoked = (device := session.get(Device, topics.device_called(identity))) and device.revoked_at
    unlisted = topics.is_reader(identity) and identity not in map(topics.reader, server.config.readers)
    return "allow" if identity and not (revoked or unlisted) and _allows(question, identity, asked) else "deny"


def _allows(question: str, identity: str, asked: dict[str, str]) -> bool:
    if question == "user":
        return "password" not in asked  # only a certificate proves a name
    if question == "topic":
        return may_use(
            identity, asked.get("routing_key", "").translate(FROM_ROUTING_KEY), asked.get("permission") != "read"
        )
    if identity == topics.SERVER_IDENTITY:
        return True
    if question == "vhost":
        return asked.get("client_id") == identity
    # No QoS 1 queue, which would store messages.
    return asked.get("name") in ("amq.topic", f"mqtt-subscription-{identity}qos0")
