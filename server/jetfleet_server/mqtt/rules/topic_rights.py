"""Who may use which topic, for a broker that asks."""

from collections.abc import Mapping

from jetfleet_protocol import topics
from jetfleet_protocol.messages import Records


def may_use(identity: str, topic: str, to_write: bool) -> bool:
    """Say whether a client may use a topic. To read, it is a filter, whose wildcards must lie within the rule's."""
    if identity == topics.SERVER_IDENTITY:
        return topic.startswith(f"{topics.ROOT}/")
    if topics.is_reader(identity):
        rules = [] if to_write else [topics.up("+", Records.kind)]
    else:
        rules = [topics.up_from(identity)] if to_write else [topics.down(identity), topics.everyone()]
    levels = topic.split("/")
    return "#" not in levels and any(_fits(rule.split("/"), levels) for rule in rules)


def _fits(rule: list[str], levels: list[str]) -> bool:
    return len(rule) == len(levels) and all(wanted in ("+", level) for wanted, level in zip(rule, levels, strict=True))


def rabbitmq_allows(question: str, identity: str, asked: Mapping[str, str]) -> bool:
    """Answer a question of RabbitMQ's HTTP authentication backend, about a client that is not revoked."""
    if question == "user":
        return "password" not in asked  # only a certificate proves a name
    if question == "topic":
        topic = asked.get("routing_key", "").translate(str.maketrans(".*", "/+"))
        return may_use(identity, topic, asked.get("permission") != "read")
    if identity == topics.SERVER_IDENTITY:
        return True
    if question == "vhost":
        return asked.get("client_id") == identity
    # No QoS 1 queue, which would store messages.
    return asked.get("name") in ("amq.topic", f"mqtt-subscription-{identity}qos0")
