"""What the agent's threads share."""

from contextlib import closing
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest

from jetfleet_agent.config import Config
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.reporter import Reporter
from jetfleet_agent.rules.steps import Wait
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.documents import Documents
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.revocations import RevocationList
from jetfleet_agent.work.executor import Executor
from jetfleet_agent.work.worker import RunningStep
from jetfleet_protocol import topics
from jetfleet_protocol.encoding import encode
from jetfleet_protocol.messages import Ack, Reply
from jetfleet_protocol.status import ModelStatus
from tests.support.fleet import wait_for
from tests.support.mqtt import in_the_servers_place
from tests.support.values import manifest


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "own.db")) as opened:
        yield opened


def test_requests_are_counted_once_when_a_sample_is_taken_during_a_summary(database, tmp_path):
    usage, outbox = {"model": "m", "version": 1, "requests": 5, "errors": 0}, Outbox(database, None)
    # The serving process answers the second summary only after the scheduler's thread has taken a sample.
    answers = [lambda: [usage], lambda: reporter.sample() or [], list, list]
    summaries, jobs = SimpleNamespace(summarise=lambda: answers.pop(0)()), SimpleNamespace(summarise=list)
    reporter = Reporter(
        Layout(tmp_path), Config(host_root=tmp_path), "d", None, summaries, jobs, outbox, None, database
    )
    reporter._models = {"m": ModelStatus(version=1, digest="d", state="serving", engine="e")}
    reporter.summarise_usage()
    reporter.summarise_usage()
    reporter.sample()
    assert [record.body["models"]["m"].get("requests", 0) for record in outbox.oldest().records] == [5, 0]


def test_the_link_goes_on_while_the_database_is_busy(fleet, database, tmp_path):
    with fleet.site(tmp_path) as site:
        device = site.enrolled_device()
    fleet.stop()
    credentials, outbox = Credentials(layout := Layout(device.state)), Outbox(database, None)
    documents, revocations = Documents(layout.desired, credentials), RevocationList(layout.revocations, credentials)
    outbox.append("result", {})
    ack = encode(Ack(server_time=datetime.now(timezone.utc), stream=outbox.oldest().stream, sequence=1))
    with in_the_servers_place(fleet) as peer, Uplink(credentials, Config(), documents, revocations, outbox) as uplink:
        peer.until(topics.up(device.id, "records"))
        with database.transaction():  # as a commit to a slow card holds it
            peer.publish(topics.down(device.id, "ack"), ack)
            wait_for(lambda: uplink.clock_error_s is not None, "the acknowledgement to reach the database")
            uplink.send(Reply(id="still-here"))
            assert b"still-here" in peer.until(topics.up(device.id, "reply"))[-1][1]
        wait_for(lambda: outbox.oldest() is None)


def test_a_step_that_the_executor_does_not_know_is_no_success():
    with pytest.raises(AssertionError, match="unreachable"):
        Executor(*[None] * 9)._perform(RunningStep(Wait(manifest(), "blocked")))
