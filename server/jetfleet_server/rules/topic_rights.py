"""Who may use which topic, for a broker that asks."""

from jetfleet_protocol import topics
from jetfleet_protocol.messages import Records


def may_use(identity: str, topic: str, to_write: bool) -> bool:
    """To read, the topic is a subscription's filter, whose wildcards must lie within the rule's."""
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
