"""`jetfleet rollout` and `jetfleet rebuild`."""

from functools import partial
from typing import Annotated

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted
from jetfleet_server.cli import rollout_output
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import (
    AllowEmpty,
    AsJson,
    Note,
    Reference,
    Select,
    Wait,
    WaitLimit,
    duration,
    group,
    patience_s,
    refuse_unused,
    share,
)
from jetfleet_server.cli.output import ago, note, print_json, print_picture, print_table, say
from jetfleet_server.cli.rollout_options import (
    GATES,
    OVERRIDES,
    PACE,
    Approve,
    Deadline,
    DryRun,
    MaxDownloads,
    MaxFailures,
    MaxSlowdown,
    Soak,
    Stage,
    WaveOrder,
    Waves,
    WavesBy,
    Window,
    option,
    policy_of,
)
from jetfleet_server.cli.waiting import conclude, count_states, explain, follow, progress
from jetfleet_server.rollouts.descriptions import caveat
from jetfleet_server.schemas.rollout_policy import Quality
from jetfleet_server.schemas.rollout_state import (
    CANCELLED,
    PAUSED,
    ROLLED_BACK,
    ROLLING_BACK,
    RUNNING,
    STAGED,
    SUCCEEDED,
    UNDER_WAY,
)
from jetfleet_server.schemas.rollouts import PlanView, ProgressView, RebuildRequest, RolloutRequest, RolloutView

app = group("Deploy model versions to devices, and follow or undo those rollouts.")

RolloutId = Annotated[
    int, typer.Argument(metavar="ID", min=0, max=1 << 60, help="The rollout's id, from `jetfleet rollout list`.")
]
MOVING = {*UNDER_WAY, ROLLING_BACK}

COMMANDS = {
    "pause": "Stop more devices from starting or switching. The gates still apply to those that have switched.",
    "resume": "Continue a paused rollout, even if it paused because its results were inconclusive.",
    "approve": "Start the next wave of a rollout that was started with --approve.",
    "activate": "Let the devices of a rollout that was started with --stage switch, wave by wave.",
    "cancel": "End a rollout permanently. Devices where it succeeded keep the new version, and the others go back.",
    "rollback": "Return devices to their last good version, unless they are pinned or a later rollout took them over.",
}


@app.command()
def start(
    reference: Reference,
    together: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME[:VERSION]]...",
            help="More models to roll out together. Each device switches to all of them at the same moment.",
        ),
    ] = None,
    select: Select = None,
    allow_empty: AllowEmpty = False,
    remark: Note = "",
    waves: Waves = "",
    waves_by: WavesBy = None,
    wave_order: WaveOrder = "",
    approve: Approve = False,
    stage: Stage = False,
    window: Window = None,
    max_downloads: MaxDownloads = None,
    max_builds: Annotated[
        int | None, option(PACE, help="How many devices may build engines at once. Default: no limit.")
    ] = None,
    deadline: Deadline = None,
    offline_grace: Annotated[
        float | None, duration("How long to wait for a device that goes offline during the rollout.", "2m", PACE)
    ] = None,
    soak: Soak = None,
    max_failures: MaxFailures = None,
    max_error_rate: Annotated[
        float | None,
        option(
            GATES,
            parser=share,
            metavar="N%",
            help="How far the error rate may rise above the previous version's. Default: 1% of requests.",
        ),
    ] = None,
    max_slowdown: MaxSlowdown = None,
    min_requests: Annotated[
        int | None, option(GATES, help="Extend each device's soak until it has had this many requests.")
    ] = None,
    max_accuracy_drop: Annotated[
        float | None,
        option(
            GATES,
            parser=share,
            metavar="N%",
            help="How many percentage points mAP50-95, mIoU or top-1 accuracy may drop on the test set. Default: 1%.",
        ),
    ] = None,
    shadow: Annotated[
        float | None,
        duration(
            "Before any device switches, run the new version beside the old one on the canaries' live requests "
            "for this long, and compare their predictions.",
            "none",
            GATES,
        ),
    ] = None,
    min_agreement: Annotated[
        float | None,
        option(
            GATES,
            parser=share,
            metavar="N%",
            help="With --shadow, how often the new version must agree with the old one. Default: 90%.",
        ),
    ] = None,
    min_frames: Annotated[
        int | None,
        option(
            GATES, help="With --shadow, pause as inconclusive if fewer frames than this could be compared. Default: 50."
        ),
    ] = None,
    require_verified: Annotated[
        bool,
        option(GATES, "--require-verified", help="Refuse a version that was pushed without real samples (smoke_only)."),
    ] = False,
    supersede: Annotated[
        bool,
        option(
            OVERRIDES,
            "--supersede",
            help="Take devices over from another rollout of this model that is still under way.",
        ),
    ] = False,
    allow_interface_change: Annotated[
        bool,
        option(
            OVERRIDES,
            "--allow-interface-change",
            help="Go ahead even if the inputs, outputs or labels differ from the serving version's.",
        ),
    ] = False,
    allow_weak_check: Annotated[
        bool,
        option(
            OVERRIDES,
            "--allow-weak-check",
            help="Go ahead even if the output check is too weak to catch FP16 or INT8 errors, as when there are no "
            "samples.",
        ),
    ] = False,
    force: Annotated[
        bool,
        option(
            OVERRIDES, "--force", help="Go ahead even if `model check` predicts that TensorRT cannot parse the model."
        ),
    ] = False,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Deploy a model version. Each device serves its current version until the new one passes the output check."""
    if not shadow:
        refuse_unused("without --shadow", min_agreement=min_agreement, min_frames=min_frames)
    quality = {
        "max_accuracy_drop": max_accuracy_drop,
        "shadow_s": shadow,
        "min_agreement": min_agreement,
        "min_frames": min_frames,
    }
    given = {
        "quality": validated(Quality, {key: value for key, value in quality.items() if value is not None}, "Options"),
        "approve": approve,
        "stage": stage,
        "window": window,
        "max_downloads": max_downloads,
        "max_builds": max_builds,
        "deadline_s": deadline,
        "offline_grace_s": offline_grace,
        "soak_s": soak,
        "max_failures": max_failures,
        "max_error_rate": max_error_rate,
        "max_slowdown": max_slowdown,
        "min_requests": min_requests,
    }
    policy = policy_of(waves, wave_order, waves_by=waves_by, **given)
    overrides = {
        "supersede": supersede,
        "allow_interface_change": allow_interface_change,
        "allow_weak_check": allow_weak_check,
        "force": force,
    }
    values = {
        "model": reference,
        "together": together or (),
        "select": select or (),
        "policy": policy,
        "require_verified": require_verified,
        "allow_empty": allow_empty,
        "note": remark,
    }
    request, limit_s = validated(RolloutRequest, values | overrides, "Options"), patience_s(wait, timeout)
    if dry_run:
        refuse_unused("with --dry-run", wait=wait)
    with Api() as api:
        if dry_run:
            show_plan(api.post(PlanView, "rollout-plans", body=request), as_json)
        else:
            announce(api, api.post(RolloutView, "rollouts", body=request), limit_s, as_json)


def announce(api: Api, rollout: RolloutView, limit_s: float | None, as_json: bool) -> None:
    """Say that a rollout has started, and wait for it if there is a limit."""
    in_waves = f" in {rollout.waves} waves" if rollout.waves > 1 else ""
    started = f"started, to {counted(len(rollout.devices), 'device')}{in_waves}"
    started = started if rollout.devices else "is prepared for the devices that match later"
    joined = f"was already started with these settings, and its state is {rollout.stage}"
    (note if as_json else say)(f"{rollout.title} {joined if rollout.joined else started}.")
    if warning := caveat(rollout.verdict):
        note(f"warning: {warning}")
    finish(api, rollout, SUCCEEDED, limit_s, as_json)


def finish(api: Api, rollout: RolloutView, goal: str, limit_s: float | None, as_json: bool) -> None:
    """Wait for the goal, if there is a limit. A pause ends the wait, since it needs a person."""

    def goes_on(view: RolloutView) -> bool:
        follows = view.state == goal and any(t.shortfall and t.online and t.waiting_for for t in view.devices)
        return view.state in MOVING - {PAUSED, goal} or (follows and goal in (PAUSED, CANCELLED))

    if limit_s is not None:
        refresh = partial(api.get, RolloutView, "rollouts", rollout.id)
        rollout = follow(rollout, refresh, goes_on, limit_s, rollout_output.summary, rollout_output.next_steps)
    conclude(rollout, None if limit_s is None else goal, as_json, rollout_output.next_steps(rollout), goes_on(rollout))


def show_plan(plan: PlanView, as_json: bool) -> None:
    print_json(plan) if as_json else print_picture(rollout_output.plan(plan))
    if plan.refusals:
        lines = [str(JetfleetError(refusal.cause, refusal.remedy)) for refusal in plan.refusals]
        raise JetfleetError("\n".join(["The rollout would be refused.", *lines]))


@app.command("list")
def list_rollouts(as_json: AsJson = False) -> None:
    """List rollouts, oldest first."""
    with Api() as api:
        rollouts = api.get(list[RolloutView], "rollouts")
    if as_json:
        print_json(rollouts)
        return
    rows = [
        (
            r.id,
            r.versions,
            r.select or "all",
            r.state,
            f"{r.wave}/{r.waves}",
            count_states(r),
            ago(r.created_at),
            r.note,
        )
        for r in rollouts
    ]
    print_table(["id", "of", "selection", "state", "wave", "devices", "started", "note"], rows, "No rollouts yet.")


@app.command()
def show(
    rollout_id: RolloutId,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing the display until the rollout ends.")] = False,
    every_device: Annotated[bool, typer.Option("--all", help="List every device, even in a large rollout.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a rollout's waves, devices, failures and timeline."""
    with Api() as api:
        rollout = api.get(RolloutView, "rollouts", rollout_id)
        if watch:
            refresh = partial(api.get, RolloutView, "rollouts", rollout_id)
            picture = partial(rollout_output.whole, every_device=every_device)
            rollout = follow(rollout, refresh, lambda view: view.state in MOVING, 1e9, picture)
    print_json(rollout) if as_json else print_picture(rollout_output.whole(rollout, every_device))


@app.command("wait")
def wait_for(
    rollout_id: RolloutId,
    staged: Annotated[
        bool, typer.Option("--staged", help="Wait only until a staged rollout is ready for `rollout activate`.")
    ] = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a rollout. The exit status is 0 only if it succeeds."""
    with Api() as api:
        rollout = api.get(RolloutView, "rollouts", rollout_id)
        finish(api, rollout, STAGED if staged else SUCCEEDED, patience_s(True, timeout), as_json)


def _add_command(name: str, help: str) -> None:
    def run(rollout_id: RolloutId, wait: Wait = False, timeout: WaitLimit = None, as_json: AsJson = False) -> None:
        limit_s = patience_s(wait, timeout)
        with Api() as api:
            rollout = api.post(RolloutView, "rollouts", rollout_id, name)
            lines = [f"{rollout.title} is {rollout.state.replace('_', ' ')}: {count_states(rollout)}."]
            lines += [explain(rollout)] * (name in ("rollback", "cancel") and not wait)
            (note if as_json else say)("\n".join(filter(None, lines)))
            goal = {"rollback": ROLLED_BACK, "pause": PAUSED, "cancel": CANCELLED}.get(name, SUCCEEDED)
            finish(api, rollout, goal, limit_s, as_json)

    app.command(name, help=help)(run)


for _name, _help in COMMANDS.items():
    _add_command(_name, _help)


def rebuild(
    name: Annotated[str | None, typer.Argument(help="Rebuild only this model's engines.")] = None,
    select: Select = None,
    at_once: Annotated[int, typer.Option(min=1, help="How many devices build at the same time.")] = 5,
    wait: Wait = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild devices' engines while the old ones keep serving. Offline devices rebuild when they reconnect."""
    request = validated(RebuildRequest, {"model": name, "select": select or (), "at_once": at_once}, "Options")
    limit_s = patience_s(wait, timeout)
    with Api() as api:
        view = api.post(ProgressView, "rebuilds", body=request)
        (note if as_json else say)(f"{view.title} started, of {counted(len(view.devices), 'engine')}.")
        if limit_s is not None:
            refresh = partial(api.get, ProgressView, "rebuilds", view.id)
            view = follow(view, refresh, lambda now: now.state == RUNNING, limit_s, progress)
    conclude(view, SUCCEEDED if wait else None, as_json, timed_out=view.state == RUNNING)
