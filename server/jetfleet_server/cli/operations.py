"""`jetfleet agent` and `jetfleet device run`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli import rollout_options as flags
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import (
    AsJson,
    Note,
    Select,
    Wait,
    WaitLimit,
    duration,
    group,
    patience_s,
    refuse_unused,
)
from jetfleet_server.cli.output import ago, print_json, print_table, say
from jetfleet_server.cli.rollouts import announce, show_plan
from jetfleet_server.schemas.models import NOT_UPLOADED
from jetfleet_server.schemas.operations import (
    ActionRequest,
    OperationRequest,
    ReleaseRequest,
    ReleaseView,
    UpgradeRequest,
)
from jetfleet_server.schemas.rollouts import PlanView, RolloutView

app = group("Upgrade the devices' agents.")

OfflineGrace = Annotated[
    float | None, duration("How long to wait for a device that goes offline or reboots.", "10m", flags.PACE)
]
SkipUnable = Annotated[
    bool,
    flags.option(
        flags.OVERRIDES,
        "--skip-unable",
        help="Skip devices whose agent.toml does not allow this, instead of refusing to start.",
    ),
]


@app.command()
def push(
    file: Annotated[Path, typer.Argument(help="A jetfleet wheel, or an offline bundle made by systemd/bundle.")],
    as_json: AsJson = False,
) -> None:
    """Store a release of the agent on the server."""
    from jetfleet_server.cli.uploads import Uploads  # it reads ONNX, which would slow `device list`

    request = ReleaseRequest(file=(uploads := Uploads()).add(file))
    with Api() as api:
        store = partial(api.call, "POST", ReleaseView, "agent-releases", json=request.model_dump(), wait_s=600)
        try:
            release = store()  # first, so that a token without the role is refused before a long upload
        except JetfleetError as error:
            if not error.cause.endswith(NOT_UPLOADED):
                raise
            uploads.upload(api)
            release = store()
    if as_json:
        print_json(release)
    else:
        say(f"Pushed agent {release.version} as a {release.kind}. Next: jetfleet agent upgrade {release.version}")


@app.command("list")
def list_releases(as_json: AsJson = False) -> None:
    """List the releases that have been pushed, and how many devices run each."""
    with Api() as api:
        releases = api.get(list[ReleaseView], "agent-releases")
    if as_json:
        print_json(releases)
    else:
        rows = [(r.version, r.kind, decimal(r.size), r.devices, ago(r.created_at)) for r in releases]
        print_table(["version", "kind", "size", "devices", "pushed"], rows, "None yet. `jetfleet agent push` adds one.")


@app.command()
def upgrade(
    version: Annotated[str, typer.Argument(help="The agent version to install, from `jetfleet agent list`.")],
    select: Select = None,
    note: Note = "",
    waves: flags.Waves = "",
    waves_by: flags.WavesBy = None,
    wave_order: flags.WaveOrder = "",
    approve: flags.Approve = False,
    stage: flags.Stage = False,
    window: flags.Window = None,
    max_downloads: flags.MaxDownloads = None,
    deadline: flags.Deadline = None,
    offline_grace: OfflineGrace = None,
    soak: flags.Soak = None,
    max_failures: flags.MaxFailures = None,
    max_slowdown: flags.MaxSlowdown = None,
    allow_downgrade: Annotated[
        bool,
        flags.option(
            flags.OVERRIDES, "--allow-downgrade", help="Install this version even on devices that run a newer agent."
        ),
    ] = False,
    skip_unable: SkipUnable = False,
    dry_run: flags.DryRun = False,
    wait: Wait = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Roll an agent release out to devices.

    A device returns to its old release by itself unless the new agent connects and serves every model.
    """
    pace = {"approve": approve, "stage": stage, "window": window, "max_downloads": max_downloads}
    limits = {"deadline_s": deadline, "offline_grace_s": offline_grace, "soak_s": soak}
    policy = flags.policy_of(
        waves, wave_order, waves_by=waves_by, max_failures=max_failures, max_slowdown=max_slowdown, **pace, **limits
    )
    values = {"select": select or (), "policy": policy, "skip_unable": skip_unable, "allow_downgrade": allow_downgrade}
    request = validated(UpgradeRequest, values | {"version": version, "note": note}, "Options")
    _start("upgrade", request, dry_run, wait, timeout, as_json)


def run(
    action: Annotated[str, typer.Argument(help="The action's name, as defined in the devices' agent.toml.")],
    select: Select = None,
    note: Note = "",
    waves: flags.Waves = "",
    waves_by: flags.WavesBy = None,
    wave_order: flags.WaveOrder = "",
    approve: flags.Approve = False,
    window: flags.Window = None,
    deadline: flags.Deadline = None,
    offline_grace: OfflineGrace = None,
    soak: flags.Soak = None,
    max_failures: flags.MaxFailures = None,
    max_slowdown: flags.MaxSlowdown = None,
    skip_unable: SkipUnable = False,
    dry_run: flags.DryRun = False,
    wait: Wait = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Run an action from the devices' agent.toml, such as a reboot, in waves.

    The rollout stops if the action fails, or if a model fails or slows down afterwards.
    """
    limits = {"deadline_s": deadline, "offline_grace_s": offline_grace, "soak_s": soak, "window": window}
    policy = flags.policy_of(
        waves,
        wave_order,
        waves_by=waves_by,
        approve=approve,
        max_failures=max_failures,
        max_slowdown=max_slowdown,
        **limits,
    )
    values = {"name": action, "note": note, "select": select or (), "policy": policy, "skip_unable": skip_unable}
    _start("action", validated(ActionRequest, values, "Options"), dry_run, wait, timeout, as_json)


def _start(
    kind: str, request: OperationRequest, dry_run: bool, wait: bool, timeout: float | None, as_json: bool
) -> None:
    limit_s, body = patience_s(wait, timeout), request.model_dump(mode="json", exclude_unset=True)
    if dry_run:
        refuse_unused("with --dry-run", wait=wait)
    with Api() as api:
        if dry_run:
            show_plan(api.call("POST", PlanView, f"{kind}-plans", json=body), as_json)
        else:
            announce(api, api.call("POST", RolloutView, f"{kind}s", json=body), limit_s, as_json)
