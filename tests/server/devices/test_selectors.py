import pytest

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.window import Window
from jetfleet_server.devices.rules.selectors import facts_of, matching_ids, parse, platform_facts
from jetfleet_server.rollouts.rules.standing import Standing, is_covered, rollouts_for
from tests.support.values import platform

FLEET = {
    name: facts_of(name, labels, platform_facts(known))
    for name, labels, known in [
        ("cam-1", {"site": "berlin"}, platform("8.5.2.2", jetpack="5.1.2", module="NVIDIA Orin NX")),
        ("cam-2", {"site": "São Paulo (north)"}, platform("10.3.0", jetpack="6.2", module="NVIDIA Jetson AGX Orin")),
        ("bot-1", {"site": "osaka"}, platform("10.16.2", jetpack="7.2", module="NVIDIA Jetson AGX Thor")),
        ("new-1", {}, None),
    ]
}


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("site = berlin,", "cam-1"),
        ("site!=berlin", "cam-2 bot-1 new-1"),
        ("site=São Paulo (north)", "cam-2"),
        ("site in (berlin, osaka), id=cam-*", "cam-1"),
        ("site not in (berlin,osaka)", "cam-2 new-1"),
        ("module=orin", "cam-1 cam-2"),
        ("module!=orin", "bot-1"),
        ("JetPack=5", "cam-1"),
        ("jetpack<=6", "cam-1 cam-2"),
        ("tensorrt>10.3", "bot-1"),
        ("tensorrt in (8.x,10.3)", "cam-1 cam-2"),
    ],
)
def test_selectors(selector, chosen):
    assert matching_ids([selector], FLEET) == chosen.split()


@pytest.mark.parametrize(
    ("selector", "complaint"),
    [
        ("site=Berlin", "No device matches site=Berlin. In use: site=São Paulo .north., site=berlin, site=osaka"),
        ("stie!=berlin", "No device has a label stie"),
        ("site=berlin,osaka", "'osaka' is not a selector.*site in"),
        ("tensorrt=10.1", "In use: tensorrt=10.16.2"),
        ("site>a", "no order"),
        ("jetpack=new", "no version"),
        (" ", "empty"),
    ],
)
def test_slips_are_refused(selector, complaint):
    with pytest.raises(JetfleetError, match=complaint):
        matching_ids([selector], FLEET)


def test_a_latecomer_gets_the_newest_finished_rollout_and_those_under_way_after_it():
    selectors = [("", True), ("", True), ("site=osaka", True), ("jetpack=5", False)]
    standing = [Standing(number, parse(text), done) for number, (text, done) in enumerate(selectors, 1)]
    assert [rollouts_for(facts, standing, 0) for facts in FLEET.values()] == [[4, 2], [2], [3], [2]]
    assert [is_covered(rollout, standing) for rollout in standing] == [True, False, False, False]
    assert (standing[3].keeps(FLEET["cam-2"]), standing[2].keeps(FLEET["cam-2"])) == (True, False)


def test_a_window_past_midnight_belongs_to_the_day_that_it_opens():
    window = Window.from_text("Fri-Mon, wed 22:00 \u2013 2")
    assert str(window) == "mon,wed,fri,sat,sun 22:00-02:00"
    moments = [(0, 22 * 60), (1, 119), (1, 120), (1, 23 * 60), (4, 60)]
    assert [window.is_open(*moment) for moment in moments] == [True, True, False, False, False]
    assert Window.from_text(str(Window.from_text("sun 0-24"))).is_open(6, 1439)
    for text in ("2am-4am", "02:00-02:00", "freitag 1-2", "25:00-26:00", "22:00-24:30"):
        with pytest.raises(ValueError, match=r"write|no day"):
            Window.from_text(text)
