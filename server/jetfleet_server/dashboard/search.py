"""Which devices the overview lists, and in what order."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from jetfleet_server.health_schemas import AlertView
from jetfleet_server.rules.alerts.kinds import KINDS
from jetfleet_server.rules.selection import Facts, matches, parse

SHOW = {"": "All devices", "troubled": "Need attention", "healthy": "Healthy", "online": "Online", "away": "Not online"}


def listed(
    facts: Mapping[str, Facts], online: Set[str], alerts: Sequence[AlertView], query: str, show: str
) -> list[str]:
    """The worst first. The query is a selector, or words from ids, labels and platforms."""
    kinds, order = defaultdict(set), list(KINDS)
    for alert in (alert for alert in alerts if not alert.silenced):
        kinds[alert.device].add(alert.kind)
    troubled = set(kinds)
    groups = {"troubled": troubled, "healthy": online - troubled, "online": online, "away": facts.keys() - online}
    shown = facts.keys() if not show else groups.get(show, {device for device in troubled if show in kinds[device]})
    if re.search(r"[=<>(]", query):
        terms = parse(query)
        found = [device for device in shown if matches(terms, facts[device])]
    else:
        words = query.lower().split()
        found = [d for d in shown if all(word in " ".join(facts[d].values()).lower() for word in words)]
    return sorted(found, key=lambda d: (min(map(order.index, kinds[d]), default=len(order)), d in online, d))
