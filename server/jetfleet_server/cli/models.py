"""`jetfleet model`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from jetfleet_protocol.manifest import Precision, TensorSpec, format_shape
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import read_text, validated
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, group
from jetfleet_server.cli.output import ago, clock, counted, note, print_fields, print_json, print_table, say
from jetfleet_server.cli.uploads import Uploads
from jetfleet_server.schemas import PushRequest, VersionView

app = group("Push and look at model versions.")

Reference = Annotated[str, typer.Argument(metavar="NAME[:VERSION]", help="Without a version, the latest.")]


@app.command()
def push(
    file: Annotated[Path, typer.Argument(help="The ONNX model.")],
    name: Annotated[str, typer.Option(help="What devices and applications call it.")],
    precision: Annotated[Precision | None, typer.Option(case_sensitive=False, help="Default: the graph's own.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="IN:MIN:OPT:MAX", help="A dynamic input's range. Repeat an input for more profiles."),
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(help="Real inputs: an .npz, or a folder of those or of images.")
    ] = None,
    expected: Annotated[Path | None, typer.Option(help="Their right outputs. Default: ONNX Runtime's.")] = None,
    task: Annotated[str, typer.Option(help="raw or classification.")] = "raw",
    labels: Annotated[Path | None, typer.Option(help="Class names, one a line.")] = None,
    calibration_cache: Annotated[Path | None, typer.Option(help="TensorRT's INT8 ranges, if you have them.")] = None,
    dla_core: Annotated[int | None, typer.Option(help="Run on this DLA core, with the GPU as fallback.")] = None,
    library_tactics: Annotated[bool, typer.Option("--library-tactics", help="Allow cuBLAS and cuDNN kernels.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a version of a model. Nothing reaches a device until a rollout."""
    uploads = Uploads()
    settings = {"precision": precision, "shapes": shape or (), "task": task, "dla_core": dla_core}
    values = {
        "name": checked_name(name, "model name"),
        "files": [uploads.add(file)],
        "samples": uploads.add_all(samples),
        "expected": uploads.add_all(expected),
        "labels": [line.strip() for line in read_text(labels).splitlines() if line.strip()] if labels else (),
        "calibration_cache": calibration_cache and uploads.add(calibration_cache),
        "settings": settings | {"library_tactics": library_tactics},
    }
    with Api() as api:
        pushed = uploads.push(api, validated(PushRequest, values, "Options"))
    for warning in pushed.warnings:
        note(f"warning: {warning}")
    reference = pushed.manifest.reference
    if as_json:
        print_json(pushed)
    elif pushed.created:
        say(f"Pushed {reference}: {decimal(pushed.size)}, {pushed.precision}, {_check(pushed)}.")
        note(f"Next: jetfleet rollout start {reference} --wait")
    else:
        say(f"{reference} is already exactly this, so no version was added.")


@app.command("list")
def list_models(
    name: Annotated[str | None, typer.Argument(help="Only this model.")] = None, as_json: AsJson = False
) -> None:
    """List every version."""
    with Api() as api:
        versions = api.get(list[VersionView], "models", name=name)
    if as_json:
        print_json(versions)
        return
    rows = [
        (
            v.manifest.reference,
            v.precision,
            decimal(v.size),
            v.manifest.task.kind,
            _check(v),
            len(v.devices),
            ago(v.created_at),
        )
        for v in versions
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
    manifest, tolerance = version.manifest, version.manifest.proof.tolerance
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
            "Precision": version.precision,
            "DLA core": manifest.recipe.dla_core,
            "Variants": ", ".join(variant.purpose for variant in manifest.variants),
            "Task": manifest.task.kind,
            "Inputs": _tensors(manifest.inputs),
            "Outputs": _tensors(manifest.outputs),
            "Profiles": "\n".join(profiles),
            "Check": _check(version),
            "Tolerance": f"{tolerance.median:g} at the median, {tolerance.max:g} at worst",
            "Warnings": "\n".join(version.warnings),
        }
    )
    rows = [
        (
            device,
            s.precision,
            s.verdict,
            None if s.error is None else f"{s.error:.2g}",
            f"{s.latency_ms} ms",
            " ".join(s.notes),
        )
        for device, s in version.devices.items()
    ]
    say("")
    print_table(["device", "precision", "verdict", "error", "latency", "notes"], rows, "No device serves it.")


def _check(version: VersionView) -> str:
    proof = version.manifest.proof
    return counted(proof.count, "real sample") if proof.real else "made-up inputs"


def _tensors(specs: tuple[TensorSpec, ...]) -> str:
    return "\n".join(f"{spec.name}  {spec.dtype}  {format_shape(spec.shape)}" for spec in specs)
