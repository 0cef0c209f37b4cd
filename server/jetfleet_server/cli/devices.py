"""`jetfleet device` and `jetfleet platforms`."""

import sys
from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.operations import run
from jetfleet_server.cli.options import (
    AnswerLimit,
    AsJson,
    Device,
    Select,
    Since,
    Until,
    Wait,
    WaitLimit,
    group,
    patience_s,
    refuse_unused,
    share,
)
from jetfleet_server.cli.output import ago, clock, note, pairs, print_fields, print_json, print_table, say
from jetfleet_server.cli.rollouts import finish
from jetfleet_server.devices.descriptions import vital_signs
from jetfleet_server.devices.rules.selectors import parse_label_changes
from jetfleet_server.schemas.common import Period
from jetfleet_server.schemas.devices import (
    ChangeView,
    DeviceDetail,
    DeviceView,
    LabelChange,
    LabelsRequest,
    PlatformView,
    RevocationRequest,
)
from jetfleet_server.schemas.rollout_state import SUCCEEDED
from jetfleet_server.schemas.rollouts import PinRequest, PinView, RolloutView

app = group("Inspect, label, pin and revoke devices, and run actions such as a reboot.")
app.command()(run)

PAGE = 1000
NO_DEVICES = "No devices yet. `jetfleet token create` lets one join."


@app.command("list")
def list_devices(select: Select = None, as_json: AsJson = False) -> None:
    """List the devices, with their state, platform, labels and models."""
    with Api() as api:
        devices = page = api.get(list[DeviceView], "devices", select=select, limit=PAGE)
        while len(page) == PAGE:
            page = api.get(list[DeviceView], "devices", select=select, limit=PAGE, after=page[-1].id)
            devices = devices + page
    if as_json:
        print_json(devices)
    else:
        print_fleet(devices)


def print_fleet(devices: list[DeviceView]) -> None:
    rows = [
        (
            device.id,
            "\n".join([_presence(device), *(f"{f.severity}: {f.code.replace('_', ' ')}" for f in device.findings)]),
            device.platform,
            device.agent_version,
            pairs(device.labels),
            "\n".join(f"{name}:{status}{_if_stale(device)}" for name, status in device.models.items()),
        )
        for device in devices
    ]
    print_table(["device", "state", "platform", "agent", "labels", "models"], rows, NO_DEVICES)


@app.command()
def show(device_id: Device, as_json: AsJson = False) -> None:
    """Show one device: its platform, health, models and recent events."""
    with Api() as api:
        device = api.get(DeviceDetail, "devices", device_id)
    if as_json:
        print_json(device)
        return
    fields: dict[str, object] = {
        "Device": device.id,
        "State": _presence(device),
        "Labels": pairs(device.labels),
        "Platform": device.platform,
        "Agent": device.agent_version,
        "Time zone": device.zone,
        "Health": ", ".join(f"{name} {text}" for name, text in vital_signs(device.telemetry).items()),
        "Traffic": f"{decimal(device.bytes_down)} to it, {decimal(device.bytes_up)} from it",
        "Assigned": ", ".join(f"{name}:{version}" for name, version in device.assigned.items()),
        "Pinned": ", ".join(device.pins).replace("*", "every model"),
        "Dropped": (
            device.records_dropped and f"{counted(device.records_dropped, 'record')} lost to a full outbox or a restore"
        )
        or None,
        "Problems": "\n".join(f"{f.severity}: {f.cause} {f.remedy}" for f in device.findings),
        "Models": "\n".join(_model_lines(name, status) for name, status in device.models.items()),
        "Jobs": "\n".join(f"{name}: {job}" for name, job in device.jobs.items()),
        "Settings": "\n".join(
            f"{each.title}: {each.value} ({each.origin}, {ago(each.created_at)})"
            + f", but {each.problem}" * bool(each.problem)
            for each in device.settings
        ),
        "HTTP": device.local_url,
        "Events": "\n".join(f"{clock(event.time)}  {getattr(event, 'message', '')}" for event in device.events),
    }
    reported = ("Health", "Problems", "Models", "Jobs")
    print_fields({name + _if_stale(device) * (name in reported): value for name, value in fields.items()})


@app.command()
def history(device_id: Device, since: Since = None, until: Until = None, as_json: AsJson = False) -> None:
    """Show which model versions, software and settings a device has had, and who changed them.

    This also works for a revoked device.
    """
    period = validated(Period, {"since": since, "until": until}, "Options")
    with Api() as api:
        changes = api.get(list[ChangeView], "devices", device_id, "changes", **period.model_dump(mode="json"))
    if as_json:
        print_json(changes)
        return
    rows = [(clock(c.start), clock(c.end) if c.end else "now", c.what, c.how, c.who, c.note) for c in changes]
    print_table(["from", "to", "what", "how", "who", "note"], rows, "Nothing is known of that time.")


@app.command()
def label(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[DEVICE] KEY=VALUE...",
            help="A device's id, unless you give --select, and then the changes. KEY=VALUE sets a label, and KEY- "
            "removes it.",
        ),
    ],
    select: Select = None,
    as_json: AsJson = False,
) -> None:
    """Set or remove the labels of one device, or of all that are selected."""
    if not (changes := words if select else words[1:]) or (not select and "=" in words[0]):
        raise typer.BadParameter("Give a device or --select, and then at least one KEY=VALUE or KEY-.")
    change = validated(LabelChange, {"labels": parse_label_changes(changes)}, "Labels")
    with Api() as api:
        if select:
            request = validated(LabelsRequest, {"labels": change.labels, "select": select}, "Options")
            devices = api.call("PATCH", list[DeviceView], "device-labels", json=request.model_dump())
        else:
            devices = [api.call("PATCH", DeviceView, "devices", words[0], "labels", json=change.model_dump())]
    if as_json:
        print_json(devices if select else devices[0])
    else:
        say("\n".join(f"{device.id}: {pairs(device.labels) or 'no labels'}" for device in devices))


@app.command()
def pin(
    device_id: Device,
    model: Annotated[
        str,
        typer.Argument(
            metavar="[NAME[:VERSION]]",
            help="Pin only this model. If you give a version, it is deployed to the device and pinned there.",
        ),
    ] = "",
    allow_interface_change: Annotated[
        bool,
        typer.Option(
            "--allow-interface-change",
            help="Go ahead even if the inputs, outputs or labels differ from the serving version's.",
        ),
    ] = False,
    allow_weak_check: Annotated[
        bool,
        typer.Option(
            "--allow-weak-check",
            help="Go ahead even if the output check is too weak to catch FP16 or INT8 errors, as when there are no "
            "samples.",
        ),
    ] = False,
    max_error_rate: Annotated[
        float | None,
        typer.Option(
            parser=share,
            metavar="N%",
            help="How far the error rate may rise above the previous version's. Default: 1% of requests.",
        ),
    ] = None,
    max_slowdown: Annotated[
        float | None,
        typer.Option(
            metavar="FACTOR", help="The highest latency allowed, as a multiple of the previous version's. Default: 2."
        ),
    ] = None,
    max_accuracy_drop: Annotated[
        float | None,
        typer.Option(
            parser=share,
            metavar="N%",
            help="How many percentage points mAP50-95, mIoU or top-1 accuracy may drop on the test set. Default: 1%.",
        ),
    ] = None,
    wait: Wait = False,
    timeout: WaitLimit = None,
) -> None:
    """Pin a device's models, so that rollouts, rollbacks and `model undeploy` leave them alone."""
    allowed = {"allow_interface_change": allow_interface_change, "allow_weak_check": allow_weak_check}
    gates = {"max_error_rate": max_error_rate, "max_slowdown": max_slowdown, "max_accuracy_drop": max_accuracy_drop}
    request, limit_s = validated(PinRequest, {"model": model} | allowed | gates, "Options"), patience_s(wait, timeout)
    if ":" not in model:
        refuse_unused("without a version to put there", wait=wait, **allowed, **gates)
    with Api() as api:
        rollout = api.post(PinView, "devices", device_id, "pins", body=request).rollout
        say(
            f"{device_id} is pinned to {model}, by rollout {rollout}."
            if rollout
            else f"{device_id} keeps {model or 'its models'} as now."
        )
        if rollout and wait:
            finish(api, api.get(RolloutView, "rollouts", rollout), SUCCEEDED, limit_s, as_json=False)


@app.command()
def unpin(device_id: Device, name: Annotated[str, typer.Argument(help="Unpin only this model.")] = "") -> None:
    """Unpin a device, so that it returns to the fleet's current model versions."""
    with Api() as api:
        api.send("DELETE", "devices", device_id, "pins", query={"model": name.partition(":")[0]})
    say(f"{device_id} follows rollouts{f' of {name}' if name else ''} again.")


@app.command()
def revoke(
    device_id: Annotated[str | None, typer.Argument(metavar="[DEVICE]", help="A device's id.")] = None,
    select: Select = None,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Do not ask for confirmation before revoking the devices that --select matches."),
    ] = False,
) -> None:
    """Disconnect stolen or retired devices permanently. They keep their models, and their ids cannot be reused."""
    if (device_id is None) == (select is None):
        raise typer.BadParameter("Give either a device or --select.")
    with Api() as api:
        if device_id is not None:
            api.send("POST", "devices", device_id, "revocation")
            say(f"{device_id} is revoked and disconnected.")
            return
        names = tuple(device.id for device in api.get(list[DeviceView], "devices", select=select))
        note("\n".join(names))
        if not (yes or sys.stdin.isatty()):
            raise JetfleetError(f"This would revoke the {counted(len(names), 'device')} above for good.", "Add --yes.")
        if not yes:
            typer.confirm(f"Revoke the {counted(len(names), 'device')} above for good?", abort=True, err=True)
        api.send("POST", "device-revocations", json=RevocationRequest(devices=names).model_dump(), wait_s=None)
    say(f"Revoked and disconnected {counted(len(names), 'device')}.")


@app.command()
def logs(
    device_id: Device,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Fetch only the log of this model's last build.")
    ] = None,
    timeout: AnswerLimit = 60,
    as_json: AsJson = False,
) -> None:
    """Fetch the logs of a device's agent, builds and serving process."""
    with Api() as api:
        query = {"model": model, "timeout": timeout}
        found = api.call("GET", dict[str, str], "devices", device_id, "logs", query=query, wait_s=timeout + 30)
    if as_json:
        print_json(found)
    else:
        sections = (f"== {title} ==\n{text.rstrip()}" for title, text in found.items())
        say("\n\n".join(sections) or f"{device_id} has not built {model}.")


def platforms(as_json: AsJson = False) -> None:
    """List each hardware and JetPack combination, and whether each model builds and passes its check there."""
    with Api() as api:
        views = api.get(list[PlatformView], "platforms")
    if as_json:
        print_json(views)
        return
    answers = {True: "yes", False: "no", None: "not yet"}
    rows: list[list[object]] = []
    for view in views:
        lead: list[object] = [view.platform, f"{len(view.devices)}: {some(view.devices, 3)}"]
        for model in view.models:
            passes = None if model.builds is False else answers[model.passes]
            latency = model.latency_ms and f"{model.latency_ms:g} ms"
            cause = model.failure and model.failure.cause
            rows.append(
                [*lead, f"{model.name}:{model.version}", answers[model.builds], passes, model.precision, latency, cause]
            )
            lead = [" ", " "]
        if not view.models:
            rows.append([*lead, *[None] * 6])
    print_table(
        ["platform", "devices", "model", "builds", "passes", "precision", "latency", "why not"], rows, NO_DEVICES
    )


def _if_stale(device: DeviceView) -> str:
    return "" if device.online else " (when last seen)"


def _presence(device: DeviceView) -> str:
    if device.online:
        return "online"
    return f"offline, seen {ago(device.last_seen)}" if device.last_seen else "never connected"


def _model_lines(name: str, status: ModelStatus) -> str:
    lines = [f"{name}:{status}", *status.notes]
    if status.engine and status.built_at and status.error is not None:
        lines.append(
            f"engine {status.engine[:12]}, built {clock(status.built_at)}, "
            f"{status.latency_ms} ms, error {status.error:.2g}"
        )
    if failure := status.update and status.update.failure:
        lines += [f"{failure.cause} ({counted(failure.attempts, 'attempt')})", failure.remedy]
    return "\n  ".join(lines)
