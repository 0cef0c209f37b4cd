from jetfleet_server.devices.rules.clones import heard


def test_restarts_are_no_clones_and_a_clone_takes_over_once_the_original_is_long_gone():
    runs, last_seen, verdicts = [], 0, []
    for now, run in [(1, "a"), (2, "b"), (3, "b"), (4, "c"), (5, "b"), (6, "c"), (7, "b"), (3600, "c"), (3601, "c")]:
        runs, is_clone = heard(runs, run, last_seen, now)
        last_seen = last_seen if is_clone else now
        verdicts.append(is_clone)
    assert verdicts == [False] * 5 + [True] + [False] * 3
