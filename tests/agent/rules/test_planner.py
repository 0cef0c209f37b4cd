from dataclasses import replace
from datetime import datetime, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfleet_agent.rules.engines import Baseline, Slot, routes
from jetfleet_agent.rules.eviction import Item, evictions, protected
from jetfleet_agent.rules.failures import Backoff, failure
from jetfleet_agent.rules.planner import plan
from jetfleet_agent.rules.steps import Activate, Build, Check, Deactivate, Download, Loaded, Observed, Serving, Wait
from jetfleet_agent.rules.summary import summarise
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.manifest import Graph, Recipe, Task, TensorSpec
from jetfleet_protocol.messages import Assignment, Desired
from jetfleet_protocol.status import Past
from tests.support.values import engine, file, manifest, platform

OLD, NEW = platform("10.3.0"), platform("11.4.1")
FRIDAY_NOON = datetime(2026, 12, 25, 12, tzinfo=timezone.utc)
V1, V2, V3 = manifest(1), manifest(2), manifest(3)


def desire(*manifests, rebuild=0):
    return Desired(
        device="d", position=(1, 1), models=tuple(Assignment(manifest=m, rebuild=rebuild) for m in manifests)
    )


def observe(on=OLD, held=(), engines=(), active=None, last_good=None, built_on=OLD, process=None, **changes):
    """`active` was built on `built_on`, and serves if the serving process runs on that too."""
    process, slots, loaded = process or on, {}, {}
    if active:
        slots = {active.name: Slot(manifest=active, engine=engine(active, built_on), last_good=last_good)}
        state = "serving" if process == built_on else "rebuilding"
        loaded = {active.name: Loaded(version=active.version, build=slots[active.name].engine.build, state=state)}
    return Observed(
        **{
            "platform": on,
            "files": {f.sha256 for m in (*held, active, last_good) if m for f in (*m.original.files, *m.companions)},
            "engines": [*engines, *(slot.engine for slot in slots.values())],
            "slots": slots,
            "serving": Serving(pid=1, fingerprint=process.fingerprint, models=loaded),
            "backoffs": {},
            "blocker": None,
            "now": 100,
            "local_time": FRIDAY_NOON,
        }
        | changes
    )


def outline(desired, observed):
    steps = plan(desired, observed)
    return [
        (type(step).__name__, step.manifest.version) if hasattr(step, "manifest") else type(step).__name__
        for step in steps
    ]


def test_a_version_is_downloaded_built_checked_and_activated_in_that_order():
    assert outline(desire(V1), observe()) == [("Download", 1)] * 3
    assert outline(desire(V1), observe(held=[V1])) == [("Build", 1)]
    assert outline(desire(V1), observe(held=[V1], engines=[engine(V1, OLD, checked=False)])) == [("Check", 1)]
    assert outline(desire(V1), observe(held=[V1], engines=[engine(V1, OLD)])) == [("Activate", 1)]
    assert outline(desire(V1), observe(active=V1)) == []


def test_no_document_keeps_everything_and_an_empty_one_removes_it():
    assert plan(None, observe(active=V1)) == []
    assert plan(desire(), observe(active=V1)) == [Deactivate("m")]


def test_new_samples_are_checked_without_a_build():
    resampled = manifest(2, original=V1.original)
    assert outline(desire(resampled), observe(active=V1, held=[resampled])) == [("Check", 2)]


def test_after_an_upgrade_the_active_version_comes_first_then_the_desired_then_the_last_good():
    other = manifest(9, name="a")
    observed = observe(NEW, held=[V3, other], active=V2, last_good=V1)
    assert outline(desire(other, V3), observed) == [("Build", 2), ("Build", 9), ("Build", 3), ("Build", 1)]
    assert outline(None, observed)[0] == ("Build", 2)


def test_the_old_process_is_restarted_only_when_its_models_can_come_straight_back():
    assert outline(None, observe(NEW, active=V1, process=OLD)) == [("Build", 1)]
    assert outline(None, observe(NEW, active=V1, process=OLD, engines=[engine(V1, NEW)]))[0] == "RestartServing"
    held = observe(NEW, active=V1, process=OLD, engines=[engine(V1, NEW)], switch_held=True)
    assert "RestartServing" not in outline(None, held)


def test_tensorrt_11_prefers_the_fp16_graph_but_does_not_wait_for_it_with_nothing_to_serve():
    half = Graph(purpose="fp16", files=(file("half"),), precision="fp16", since=(11, 0))
    model = manifest(variants=(half,))
    assert file("half") not in [step.file for step in plan(desire(model), observe())]
    assert file("m1.onnx") not in [step.file for step in plan(desire(model), observe(NEW))]
    build, download = plan(desire(model), observe(NEW, active=model))
    assert (build.route.graph, download.file) == (model.original, file("half"))


def test_a_rebuild_leaves_the_old_engine_serving_and_retimes():
    (build,) = plan(desire(V1, rebuild=4), observe(active=V1))
    assert (build.rebuild, build.fresh_timings) == (4, True)
    (activate,) = plan(desire(V1, rebuild=4), observe(active=V1, engines=[engine(V1, OLD, rebuild=4)]))
    assert activate.engine.rebuild == 4


def test_a_blocker_holds_builds_but_not_a_rollback():
    observed = observe(active=V2, last_good=V1, held=[V3], engines=[engine(V1, OLD)], blocker="hot")
    assert plan(desire(V3), observed) == [Wait(V3, "blocked", "hot")]
    assert outline(desire(V1), observed) == [("Activate", 1)]


@pytest.mark.parametrize(("retry_at", "state"), [(0, "failed"), (101, "retrying"), (100, "queued")])
def test_a_backoff_holds_its_step_until_an_upgrade_and_the_old_version_stays_reported(retry_at, state):
    observed = observe(active=V1, held=[V2])
    backoffs = {plan(desire(V2), observed)[0].work: Backoff(failure("crash", "x", 1), retry_at, state == "failed")}
    observed = replace(observed, backoffs=backoffs)
    status = summarise(desire(V2), observed, plan(desire(V2), observed), [])["m"]
    assert (status.version, status.state, status.update.version, status.update.state) == (1, "serving", 2, state)
    assert ("Build", 2) in outline(desire(V2), observe(NEW, active=V1, held=[V2], backoffs=backoffs))


def test_the_old_version_comes_back_while_the_new_one_cannot_be_activated():
    observed = observe(
        active=V1, held=[V2], engines=[engine(V2, OLD)], serving=Serving(pid=1, fingerprint=OLD.fingerprint, models={})
    )
    backoffs = {plan(desire(V2), observed)[0].work: Backoff(failure("out_of_memory", "x", 5), 0, True)}
    assert outline(desire(V2), replace(observed, backoffs=backoffs)) == [("Activate", 1), ("Wait", 2)]


@pytest.mark.parametrize(("kind", "first"), [("out_of_memory", "Build"), ("check_failed", "Wait")])
def test_a_model_that_is_down_outlasts_a_shortage_and_its_failure_is_not_blamed_on_its_successor(kind, first):
    observed = observe(NEW, active=V1)
    observed = replace(observed, backoffs={plan(None, observed)[0].work: Backoff(failure(kind, "x", 5), 0, True)})
    assert outline(desire(V2), observed)[0] == (first, 1)
    assert summarise(desire(V2), observed, plan(desire(V2), observed), [])["m"].update.state == "queued"


def test_the_key_follows_graph_recipe_and_platform_and_not_labels():
    def key(model, on=OLD):
        return routes(model, on)[0].key

    assert len({key(V1), key(V2), key(V1, NEW), key(manifest(recipe=Recipe(precision="fp16")))}) == 4
    assert key(manifest(task=Task(labels=file("labels")))) == key(V1)


ENGINES = st.lists(
    st.builds(engine, st.sampled_from([V1, V2, V3]), st.sampled_from([OLD, NEW]), st.integers(0, 2), st.booleans())
)


@given(ENGINES, st.sampled_from([V1, V2, V3]), st.integers(0, 2), st.sampled_from([OLD, NEW]))
def test_from_any_cache_only_checked_engines_serve_and_the_plan_converges(engines, wanted, rebuild, on):
    desired, observed = (
        desire(wanted, rebuild=rebuild),
        observe(on, engines=list({e.build: e for e in engines}.values())),
    )
    for _ in range(10):
        step = next(iter(plan(desired, observed)), None)
        if isinstance(step, Download):
            observed = replace(observed, files={*observed.files, step.file.sha256})
        elif isinstance(step, Build):
            observed = replace(observed, engines=[*observed.engines, engine(wanted, on, step.rebuild, checked=False)])
        elif isinstance(step, Check):
            checked = engine(wanted, on, step.engine.rebuild)
            observed = replace(observed, engines=[checked if e == step.engine else e for e in observed.engines])
        elif isinstance(step, Activate):
            assert step.engine.check_for(wanted)
            assert step.engine.fingerprint == on.fingerprint
            loaded = {"m": Loaded(version=wanted.version, build=step.engine.build, state="serving")}
            serving = Serving(pid=1, fingerprint=on.fingerprint, models=loaded)
            observed = replace(observed, slots={"m": Slot(manifest=wanted, engine=step.engine)}, serving=serving)
    assert plan(desired, observed) == []
    assert observed.slots["m"].engine.rebuild >= rebuild


def test_eviction_takes_the_least_recently_used_and_never_the_active_or_last_good():
    stale, unused = engine(V2, NEW), engine(V3, OLD)
    kept = protected(None, observe(active=V2, last_good=V1, engines=[engine(V1, OLD), stale, unused]))
    order = [engine(V1, OLD).build, file("m1.onnx").sha256, unused.build, engine(V2, OLD).build, stale.build]
    items = [Item(used, name, 10) for used, name in enumerate(order)]
    assert [evictions(items, kept, limit) for limit in (50, 40, 0)] == [[], [unused.build], [unused.build, stale.build]]


@pytest.mark.parametrize(("kind", "retried"), [("check_failed", True), ("unsupported_operator", False)])
def test_fp32_is_tried_from_the_original_graph_once_fp16_has_failed_for_good(kind, retried):
    half = Graph(purpose="fp16", files=(file("half"),), precision="fp16", since=(11, 0))
    model = manifest(variants=(half,), recipe=Recipe(precision="fp16"), fp32_retry=True)
    observed = observe(NEW, files={f.sha256 for f in model.files})
    [first] = plan(desire(model), observed)
    observed = replace(observed, backoffs={first.work: Backoff(failure(kind, "", 1), 0, lasting=True)})
    [second] = plan(desire(model), observed)
    assert first.route.graph == half
    if retried:
        assert (second.route.graph, second.route.recipe.precision) == (model.original, "fp32")
        observed = replace(observed, engines=[engine(model, NEW, retried=True)])
        assert outline(desire(model), observed) == [("Activate", 1)]
        assert protected(desire(model), observed) >= {observed.engines[0].build}
    else:  # the other graph is tried by the same recipe, and then it has failed
        assert (second.route.graph, second.route.recipe.precision) == (model.original, "fp16")
        both = dict.fromkeys((first.work, second.work), observed.backoffs[first.work])
        assert [step.state for step in plan(desire(model), replace(observed, backoffs=both))] == ["failed"]


def test_a_device_goes_only_as_far_as_its_phase_its_window_and_its_application_allow():
    def next_step(observed, **terms):
        [step] = plan(Desired(device="d", position=(1, 1), models=(Assignment(manifest=V2, **terms),)), observed)
        return f"{step.state}: {step.detail}" if isinstance(step, Wait) else type(step).__name__

    fetched, built = observe(held=[V2], active=V1), observe(held=[V2], active=V1, engines=[engine(V2, OLD)])
    assert (next_step(fetched, phase="download"), next_step(fetched, phase="build")) == ("downloaded: None", "Build")
    assert next_step(built, phase="build") == "staged: Waiting for the rollout."
    assert next_step(built, phase="trial", window="fri 11:00-13:00") == "Activate"
    assert "maintenance window" in next_step(built, window="sat 11:00-13:00")
    assert "clock" in next_step(replace(built, local_time=FRIDAY_NOON.replace(year=1970)), window="00:00-24:00")
    assert "switch lock" in next_step(replace(built, switch_held=True))


@pytest.mark.parametrize(
    ("record", "age_s", "reverts"),
    [
        ({"crashes": 3}, 50, True),
        ({"errors_in_a_row": 10}, 50, True),
        ({"crashes": 2}, 50, False),
        ({"crashes": 3}, 500, False),
    ],
)
def test_a_new_version_that_keeps_failing_gives_way_to_the_last_good(record, age_s, reverts):
    observed = observe(active=V2, last_good=V1, engines=[engine(V1, OLD)], probation_s=100, switch_held=True)
    observed.slots["m"] = observed.slots["m"].model_copy(update={"since": FRIDAY_NOON.timestamp() - age_s})
    observed.serving.models["m"] = observed.serving.models["m"].model_copy(update=record)
    assert outline(desire(V2), observed) == [("Activate", 1)] * reverts


@pytest.mark.parametrize(
    ("record", "situation", "cause"),
    [
        ({"answers": 48, "errors": 189}, {}, "189 of 237 requests failed"),
        ({"answers": 48, "errors": 9}, {}, None),
        ({"answers": 5000, "errors": 40}, {}, None),
        ({"answers": 48, "errors": 189, "bad_inputs": 189}, {}, None),
        ({"answers": 48, "errors": 189, "bad_inputs": 189}, {"other_inputs": True}, "189 of 237"),
        ({"answers": 30, "latency_ms": 136}, {}, "It takes 136 ms"),
        ({"answers": 30, "latency_ms": 3.9}, {}, None),
        ({"answers": 30, "latency_ms": 136}, {"max_slowdown": 100}, None),
        ({"answers": 30, "latency_ms": 136}, {"phase": "trial"}, None),
        ({"answers": 30, "latency_ms": 136}, {"phase": "trial", "online": False}, "It takes 136 ms"),
    ],
)
def test_the_device_holds_a_new_version_to_its_gates_through_probation(record, situation, cause):
    old = manifest(1, inputs=(TensorSpec(name="old", dtype="float32"),)) if "other_inputs" in situation else V1
    observed = observe(
        active=V2, last_good=old, engines=[engine(old, OLD)], probation_s=100, online=situation.get("online", True)
    )
    before = Baseline(fingerprint=OLD.fingerprint, past=Past(latency_ms=2, best_ms=1, error_rate=0))
    observed.slots["m"] = observed.slots["m"].model_copy(update={"since": FRIDAY_NOON.timestamp(), "baseline": before})
    observed.serving.models["m"] = observed.serving.models["m"].model_copy(update=record)
    gates = Gates(max_error_rate=0.01, max_slowdown=situation.get("max_slowdown", 2))
    assignment = Assignment(manifest=V2, gates=gates, phase=situation.get("phase", "serve"))
    steps = plan(Desired(device="d", position=(1, 1), models=(assignment,)), observed)
    assert [(s.manifest.version, cause in s.reversion.failure.cause) for s in steps] == [(1, True)] * bool(cause)


def timed(**figures):
    built = engine(V2, OLD)
    return built.model_copy(update={"passed": {k: v.model_copy(update=figures) for k, v in built.passed.items()}})


def gated(**changes):
    assignment = Assignment(manifest=V2, gates=Gates(max_error_rate=0.01, max_slowdown=2), **changes)
    return Desired(device="d", position=(1, 1), models=(assignment,))


@pytest.mark.parametrize(
    ("best_ms", "told", "situation", "step"),
    [
        (1.9, {}, {}, "Activate"),
        (5, {}, {}, "Retime"),
        (5, {}, {"blocker": "It is too hot."}, "Wait"),
        (5, {"rollback": True}, {}, "Activate"),
        (5, {}, {"active": None}, "Activate"),
    ],
)
def test_versions_are_timed_again_only_if_their_checks_times_would_breach_the_gate(best_ms, told, situation, step):
    observed = observe(**{"held": [V2], "engines": [timed(best_ms=best_ms)], "active": V1} | situation)
    assert outline(gated(**told), observed) == [(step, 2)]


def test_the_new_times_are_the_gates_baseline_for_that_rollout_alone():
    [retime] = plan(gated(rollout=7), observe(held=[V2], engines=[timed(best_ms=5)], active=V1))
    observed = observe(held=[V2], engines=[timed(best_ms=9, active_ms={retime.work: 3})], active=V1)
    [activate] = plan(gated(rollout=7), observed)
    assert activate.baseline.past.best_ms == 3
    assert outline(gated(rollout=8), observed) == [("Retime", 2)]
