"""Routes for an outside broker."""

from typing import Annotated, Literal
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from jetfleet_protocol import topics
from jetfleet_server.api.context import Server
from jetfleet_server.auth.storage import operator_with
from jetfleet_server.devices.revocation import barred
from jetfleet_server.mqtt.rules.topic_rights import rabbitmq_allows
from jetfleet_server.store.tables.devices import Device

router, rabbitmq = APIRouter(), APIRouter()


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
    return "allow" if identity and not (revoked or unlisted) and rabbitmq_allows(question, identity, asked) else "deny"
