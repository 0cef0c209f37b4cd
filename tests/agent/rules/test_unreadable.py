"""A document from a newer server, with an assignment that this agent cannot read or honour."""

import json

import pytest

from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.messages import Assignment, Desired
from tests.support.simulated_fleet import SimulatedDevice
from tests.support.values import manifest


def document(*manifests, change=lambda first: None):
    sent = json.loads(encode(Desired(device="d", position=(1, 1), models=[Assignment(manifest=m) for m in manifests])))
    change(sent["models"][0])
    return decode(Desired, json.dumps(sent).encode())[0]


@pytest.mark.parametrize("has_a_version", [True, False])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda first: first["manifest"]["recipe"].update(precision="fp4"), "precision"),
        (
            lambda first: first["manifest"]["task"].update(preprocessing={"width": 1, "height": 1, "resize": "x"}),
            "resize",
        ),
        (lambda first: first["manifest"]["task"].update(kind="depth"), "its task is depth"),
        (lambda first: first.update(needs=["box_limits", "telepathy"]), "it needs telepathy"),
    ],
    ids=["precision", "resize", "task", "capability"],
)
def test_it_fails_alone_and_the_version_before_goes_on_serving(change, named, has_a_version):
    device = SimulatedDevice()
    if has_a_version:
        device.desired = document(manifest(1))
        device.work(0)
    device.desired = document(manifest(2), manifest(1, name="other"), change=change)
    models = device.work(0).models
    assert (models["other"].state, models["other"].update) == ("serving", None)
    assert (models["m"].version, models["m"].state) == ((1, "serving") if has_a_version else (2, "failed"))
    update = models["m"].update
    assert (update.version, update.state, update.failure.kind) == (2, "failed", "agent_too_old")
    assert named in update.failure.cause


@pytest.mark.parametrize("change", [lambda first: first.pop("manifest"), lambda first: first["manifest"].pop("name")])
def test_one_that_names_no_model_spoils_the_document_since_any_model_might_be_meant(change):
    with pytest.raises(BadMessage):
        document(manifest(), change=change)
