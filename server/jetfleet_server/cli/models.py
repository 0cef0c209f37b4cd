"""`jetfleet model`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.https import ServerUnreachable
from jetfleet_protocol.manifest import TensorSpec, format_shape
from jetfleet_protocol.quality import figures_text, gated
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.accuracy import compare, score
from jetfleet_server.cli.captures import capture
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.jobs import report
from jetfleet_server.cli.options import AsJson, Reference, Select, Wait, WaitLimit, group, patience_s, refuse_unused
from jetfleet_server.cli.output import ago, clock, note, print_fields, print_json, print_table, say
from jetfleet_server.cli.push import push
from jetfleet_server.cli.thresholds import set_thresholds
from jetfleet_server.cli.waiting import LONGEST_PAUSE_S, by_reason
from jetfleet_server.intake.forecast import NO
from jetfleet_server.models import descriptions
from jetfleet_server.schemas.models import CheckView, VersionView
from jetfleet_server.schemas.rollouts import Holder, PruneRequest, PruneView, UndeployRequest, UndeployView

app = group("Push, inspect, score and remove model versions.")
for _command in (push, score, compare, report, capture):
    app.command()(_command)

app.command("set")(set_thresholds)

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]


@app.command("list")
def list_models(
    name: Annotated[str | None, typer.Argument(help="Include only this model's versions.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the model versions on the server."""
    with Api() as api:
        every = api.get(list[VersionView], "models", name=name)
    if as_json:
        print_json(every)
        return
    rows = [
        (
            v.manifest.reference,
            v.precision,
            decimal(v.size),
            v.manifest.task.kind,
            descriptions.evidence(v.manifest.proof),
            v.accuracy and figures_text(gated(v.accuracy.figures)),
            f"{len(v.devices)} ({len(v.offline)} offline)" if v.offline else len(v.devices),
            ago(v.created_at),
            v.note,
        )
        for v in every
    ]
    headers = ["model", "precision", "size", "task", "check", "accuracy", "devices", "pushed", "note"]
    print_table(headers, rows, "No models yet. Add one with `jetfleet model push`.")


@app.command()
def show(reference: Reference, as_json: AsJson = False) -> None:
    """Show a version's settings, and its output check, accuracy and latency on each device that serves it."""
    with Api() as api:
        version = api.get(VersionView, "models", reference)
    if as_json:
        print_json(version)
        return
    manifest, task = version.manifest, version.manifest.task
    profiles = (
        " ".join(":".join([name, *map(format_shape, (r.min, r.opt, r.max))]) for name, r in profile.items())
        for profile in manifest.recipe.profiles
    )
    print_fields(
        {
            "Model": manifest.reference,
            "Note": version.note,
            "Digest": version.digest,
            "Pushed": clock(version.created_at),
            "Size": decimal(version.size),
            "Precision": version.precision + ", or fp32 where that fails" * manifest.fp32_retry,
            "DLA core": manifest.recipe.dla_core,
            "Variants": "\n".join(map(descriptions.variant_text, manifest.variants)),
            "Task": descriptions.task_text(task),
            "Pictures": task.preprocessing and descriptions.preprocessing_text(task.preprocessing),
            "Inputs": _tensors(manifest.inputs),
            "Outputs": _tensors(manifest.outputs),
            "Profiles": "\n".join(profiles),
            "Check": descriptions.evidence(manifest.proof) + _passed_on(len(version.devices)),
            "Tolerance": "\n".join(map(descriptions.comparator_text, manifest.proof.comparators)),
            "Accuracy": descriptions.accuracy_text(version.accuracy),
            "Warnings": "\n".join(version.warnings),
        }
    )
    rows = [
        (
            f"{device} (offline; when last seen)" if device in version.offline else device,
            s.precision,
            s.verdict,
            descriptions.errors_text(s),
            descriptions.engine_accuracy_text(s, version.accuracy),
            f"{s.latency_ms} ms",
            " ".join(s.notes),
        )
        for device, s in version.devices.items()
    ]
    say("")
    scored = f"accuracy on {version.accuracy.part_pictures}" if version.accuracy else "accuracy"
    print_table(["device", "precision", "verdict", "error", scored, "latency", "notes"], rows, "No device serves it.")


@app.command()
def check(
    reference: Reference,
    jetpacks: Annotated[
        bool, typer.Option("--jetpacks", help="Check every JetPack release instead of the fleet's platforms.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Predict whether TensorRT can parse a version on each platform. The exit status is 1 if any cannot."""
    with Api() as api:
        found = api.get(CheckView, "models", reference, "check")
    shown = found.fleet if found.fleet and not jetpacks else found.jetpacks
    if as_json:
        print_json(found)
    else:
        if not (found.fleet or jetpacks):
            note("No device has reported its platform yet, so this is for every JetPack.")
        rows = [
            (
                f.platform,
                len(f.devices) or None,
                f.parses,
                f.graph,
                "\n".join([*(o.cause for o in f.obstacles), *f.notes]),
            )
            for f in shown
        ]
        print_table(["platform", "devices", "parses", "graph", "why"], rows)
    if refusing := [forecast for forecast in shown if forecast.parses == NO]:
        remedies = dict.fromkeys(o.remedy for forecast in refusing for o in forecast.obstacles if o.certain)
        raise JetfleetError(
            f"{found.model} will not parse on {counted(len(refusing), 'platform')}.", " ".join(remedies)
        )


@app.command()
def undeploy(
    name: Annotated[str, typer.Argument(help="The model's name.")],
    select: Select = None,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    wait: Wait = False,
    timeout: WaitLimit = None,
    as_json: AsJson = False,
) -> None:
    """Stop serving a model, also on devices that enrol later. Its versions are kept, so you can roll it out again."""
    limit_s = patience_s(wait, timeout)
    if dry_run:
        refuse_unused("with --dry-run", wait=wait)
    with Api() as api:

        def ask(dry_run: bool) -> UndeployView:
            request = UndeployRequest(select=tuple(select or ()), dry_run=dry_run)
            return api.post(UndeployView, "models", name, "undeploy", body=request)

        if sys.stdin.isatty() and not (yes or dry_run):
            typer.confirm(f"Stop serving {name} on {counted(len(ask(True).devices), 'device')}?", abort=True, err=True)
        done, tell = ask(dry_run), note if as_json else say
        if as_json:
            print_json(done)
        tell(f"{'Would take' if dry_run else 'Taking'} {done.model} off {some(done.devices) or 'no device'}.")
        if done.pinned:
            tell(f"It stays on {some(done.pinned)}, pinned.")
        if limit_s is not None:
            _await_removal(api, done.model, select, limit_s)
            tell(f"Undeployed {done.model}: no selected device serves it.")
        elif done.devices and not dry_run:
            note("Each device stops serving it when it gets the word. Repeat this with --wait to see that it has.")


def _await_removal(api: Api, name: str, select: list[str] | None, limit_s: float) -> None:
    started, shown = time.monotonic(), list[str]()
    left = api.get(list[Holder], "models", name, "holders", select=select)
    while any(holder.expected_to_go for holder in left) and (waited_s := time.monotonic() - started) < limit_s:
        if shown != (lines := by_reason("Waiting", ((holder.device, holder.why) for holder in left))):
            note("\n".join(shown := lines))
        time.sleep(min(LONGEST_PAUSE_S, 0.1 + waited_s / 20))
        with suppress(ServerUnreachable):
            left = api.get(list[Holder], "models", name, "holders", select=select)
    if left:
        lines = by_reason("Not changed", ((holder.device, holder.why) for holder in left))
        code = "timeout" if any(holder.expected_to_go for holder in left) else "failed"
        headline = f"{name} may still be serving on {counted(len(left), 'device')}."
        raise JetfleetError("\n".join([headline, *lines]), code=code)


def _passed_on(devices: int) -> str:
    return (
        f"; passed on the {counted(devices, 'device')} below" if devices else "; each device runs it before it serves"
    )


@app.command()
def prune(
    name: Annotated[str | None, typer.Argument(help="Include only this model's versions.")] = None,
    keep: Annotated[int, typer.Option(min=1, help="Always keep this many of each model's latest versions.")] = 3,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Delete older versions that no device has, is waiting for, or would roll back to."""
    request = validated(PruneRequest, {"model": name, "keep": keep, "dry_run": dry_run}, "Options")
    with Api() as api:
        done = api.call("POST", PruneView, "prunings", json=request.model_dump(), wait_s=None)
    if as_json:
        print_json(done)
    elif done.versions:
        say(f"{'Would prune' if dry_run else 'Pruned'} {', '.join(done.versions)}: {decimal(done.bytes)}.")
    elif done.bytes:
        say(f"{'Would prune' if dry_run else 'Pruned'} test sets that were replaced: {decimal(done.bytes)}.")
    else:
        say(f"Every version is in use, or among its model's latest {keep}.")


def _tensors(specs: tuple[TensorSpec, ...]) -> str:
    return "\n".join(f"{spec.name}  {spec.dtype}  {format_shape(spec.shape)}" for spec in specs)
