import pytest

from jetfleet_protocol import topics
from jetfleet_server.auth.attempt_limits import BURST, ONE_IN_S, AttemptLimiter
from jetfleet_server.core.errors import Denied, TooMany
from jetfleet_server.mqtt.rules.rate_limits import STORED_BURST_BYTES, RateLimit
from jetfleet_server.mqtt.rules.topic_rights import may_use, rabbitmq_allows

READER = topics.reader("grafana")


@pytest.mark.parametrize(
    ("identity", "topic", "writes", "allowed"),
    [
        ("a", topics.up("a", "status"), True, True),
        ("a", topics.down("a"), False, True),
        ("a", topics.everyone(), False, True),
        ("a", topics.up("b", "status"), True, False),
        ("a", topics.down("b"), False, False),
        ("a", topics.down("a", "desired"), True, False),
        ("a", "#", False, False),
        (READER, topics.up("+", "records"), False, True),
        (READER, topics.up("+", "status"), False, False),
        (READER, topics.up("a", "records"), True, False),
    ],
)
def test_a_client_may_use_only_its_own_topics(identity, topic, writes, allowed):
    asked = {"routing_key": topic.translate(str.maketrans("/+", ".*")), "permission": "write" if writes else "read"}
    assert may_use(identity, topic, writes) == rabbitmq_allows("topic", identity, asked) == allowed


def test_rabbitmq_admits_no_password_no_borrowed_client_id_and_no_stored_queue():
    questions = [
        ("user", {}, {"password": ""}),
        ("vhost", {"client_id": "a"}, {"client_id": "b"}),
        ("resource", {"name": "mqtt-subscription-aqos0"}, {"name": "mqtt-subscription-aqos1"}),
    ]
    for question, *asked in questions:
        assert [rabbitmq_allows(question, "a", each) for each in asked] == [True, False]


def test_a_device_is_held_to_its_rate_and_floods_only_if_it_keeps_on():
    limit, size = RateLimit(1 << 10, now=0), 256 << 10
    assert not limit.admits("status", size + 1, now=0)
    assert sum(limit.admits("records", size, now=0) for _ in range(200)) == STORED_BURST_BYTES // size
    assert (limit.admits("records", size, now=256), limit.floods(now=256)) == (True, False)
    for _ in range(100):
        limit.refuse(size, now=256)
    assert limit.floods(now=256)


def test_only_wrong_secrets_use_up_an_addresss_attempts():
    limiter = AttemptLimiter()

    def attempt(address, now, wrong=True):
        try:
            with limiter.counted(address, now):
                if wrong:
                    raise Denied("No.")
        except (Denied, TooMany) as error:
            return error.status

    assert {attempt("a", 0, wrong=False) for _ in range(2 * BURST)} == {None}
    assert [attempt("a", 0) for _ in range(BURST + 1)] == [401] * BURST + [429]
    assert (attempt("b", 0), attempt("a", ONE_IN_S)) == (401, 401)
