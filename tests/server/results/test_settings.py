from hypothesis import given
from hypothesis import strategies as st

from jetfleet_server.devices.rules.selectors import matches, parse
from jetfleet_server.results.rules.settings import JOB, Key, Rule, RuleIndex

TERMS = ("site=a", "site in (a,b)", "site!=a", "rack=1", "id=d1", "id=d*", "id in (d2,e?)", "jetpack=5", "module=orin")
IDS = st.sampled_from(["d1", "d2", "e1"])
FACTS = {"site": st.sampled_from("abc"), "rack": st.just("1"), "jetpack": st.just("5.1"), "module": st.just("Orin NX")}


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.lists(st.sampled_from(TERMS), max_size=2), st.sets(IDS, max_size=1))),
    st.fixed_dictionaries({"id": IDS}, optional=FACTS),
)
def test_the_newest_setting_that_selects_a_device_is_in_force(drafts, facts):
    rules = [
        Rule(number, Key(JOB, name), parse(",".join(terms)), "{}", dict.fromkeys(adopted, "{}"))
        for number, (name, terms, adopted) in enumerate(drafts)
    ]
    newest = {rule.key: rule.id for rule in rules if facts["id"] in rule.adopted or matches(rule.terms, facts)}
    assert {key: choice.rule for key, choice in RuleIndex(rules).in_force(facts).items()} == newest
