"""`jetfleet model`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import TensorSpec, format_shape
from jetfleet_server.cli import versions
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, group
from jetfleet_server.cli.output import ago, clock, note, print_fields, print_json, print_table, say
from jetfleet_server.cli.push import push
from jetfleet_server.rules.parsing import NO
from jetfleet_server.rules.wording import counted
from jetfleet_server.schemas import CheckView, VersionView

app = group("Push and look at model versions.")
app.command()(push)

Reference = Annotated[str, typer.Argument(metavar="NAME[:VERSION]", help="Without a version, the latest.")]


@app.command("list")
def list_models(
    name: Annotated[str | None, typer.Argument(help="Only this model.")] = None, as_json: AsJson = False
) -> None:
    """List every version."""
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
            versions.evidence(v.manifest.proof),
            len(v.devices),
            ago(v.created_at),
        )
        for v in every
    ]
    headers = ["model", "precision", "size", "task", "check", "devices", "pushed"]
    print_table(headers, rows, "No models yet. Add one with `jetfleet model push`.")


@app.command()
def show(reference: Reference, as_json: AsJson = False) -> None:
    """Show a version, and how it does on each device that serves it."""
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
            "Digest": version.digest,
            "Pushed": clock(version.created_at),
            "Size": decimal(version.size),
            "Precision": version.precision + ", or fp32 where that fails" * manifest.fp32_retry,
            "DLA core": manifest.recipe.dla_core,
            "Variants": "\n".join(map(versions.variant_text, manifest.variants)),
            "Task": versions.task_text(task),
            "Pictures": task.preprocessing and versions.preprocessing_text(task.preprocessing),
            "Inputs": _tensors(manifest.inputs),
            "Outputs": _tensors(manifest.outputs),
            "Profiles": "\n".join(profiles),
            "Check": versions.evidence(manifest.proof),
            "Tolerance": "\n".join(map(versions.comparator_text, manifest.proof.comparators)),
            "Warnings": "\n".join(version.warnings),
        }
    )
    rows = [
        (
            device,
            s.precision,
            s.verdict,
            versions.errors_text(s),
            f"{s.latency_ms} ms",
            " ".join(s.notes),
        )
        for device, s in version.devices.items()
    ]
    say("")
    print_table(["device", "precision", "verdict", "error", "latency", "notes"], rows, "No device serves it.")


@app.command()
def check(
    reference: Reference,
    jetpacks: Annotated[bool, typer.Option("--jetpacks", help="For every JetPack, not for the fleet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether each platform will parse a version. Exits 1 if one will not."""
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


def _tensors(specs: tuple[TensorSpec, ...]) -> str:
    return "\n".join(f"{spec.name}  {spec.dtype}  {format_shape(spec.shape)}" for spec in specs)
