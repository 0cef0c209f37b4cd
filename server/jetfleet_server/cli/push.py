"""`jetfleet model push`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from jetfleet_client.vision.tasks import CLASSIFICATION, RAW, TASKS, defaults_of, finds_boxes
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Activation, Color, Filter, Layout, Precision, Resize
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AsJson, Note, refuse_unused
from jetfleet_server.cli.output import note, print_json, say
from jetfleet_server.cli.uploads import Uploads
from jetfleet_server.modelfiles import metadata
from jetfleet_server.modelfiles.description import Description, describe_version
from jetfleet_server.modelfiles.shapes import from_trtexec
from jetfleet_server.models.descriptions import accuracy_text, evidence, forecast_lines, preprocessing_text
from jetfleet_server.schemas.models import PushView


def _panel(title: str) -> Any:
    def option(*names: str, help: str, **more: Any) -> Any:
        return typer.Option(*names, help=help, rich_help_panel=title, case_sensitive=False, show_default=False, **more)

    return option


build, check, picture, trtexec = map(_panel, ("Build", "Check", "Task", "As trtexec spells them"))


def push(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="The ONNX model, or a .toml file of settings.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The name by which devices and applications refer to the model.")
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="NAME:VERSION", help="Copy every setting that you do not give from this version."
        ),
    ] = None,
    remark: Note = "",
    config: Annotated[
        Path | None, typer.Option(help="Read these settings from a TOML file. Flags override it.")
    ] = None,
    deepstream_config: Annotated[
        Path | None, typer.Option(help="Read the model and its settings from a DeepStream nvinfer configuration file.")
    ] = None,
    precision: Annotated[
        Precision | None, build(help="The precision of the engine. Default: the precision of the ONNX graph.")
    ] = None,
    fp32_retry: Annotated[
        bool | None,
        build(
            "--fp32-retry", help="Try FP32 on any device where the lower precision fails its build or its output check."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        build(
            "--shape",
            "-p",
            metavar="IN:MIN:OPT:MAX",
            help="The minimum, optimal and maximum shapes of a dynamic input. Repeat it for more optimization "
            "profiles.",
        ),
    ] = None,
    max_batch: Annotated[
        int | None, build(help="The largest batch size, if the batch axis is dynamic. Default: 1.")
    ] = None,
    calibration_cache: Annotated[
        Path | None,
        build(
            "--calibration-cache",
            "--calib",
            help="Use this TensorRT INT8 calibration cache instead of calibrating on the samples.",
        ),
    ] = None,
    dla_core: Annotated[
        int | None, build("--dla-core", "--useDLACore", help="Run on this DLA core, with the GPU as fallback.")
    ] = None,
    library_tactics: Annotated[bool | None, build("--library-tactics", help="Allow cuBLAS and cuDNN kernels.")] = None,
    samples: Annotated[
        Path | None,
        check(
            help="Real inputs for the output check and INT8 calibration. Give an .npz file, or a folder of images or"
            " .npz files."
        ),
    ] = None,
    expected: Annotated[
        Path | None,
        check(help="The reference outputs for the samples, as .npz files. Default: ONNX Runtime's outputs."),
    ] = None,
    test_set: Annotated[
        Path | None,
        check(
            metavar="DIR",
            help="Score this and every later version on these labelled pictures (YOLO, COCO or class folders).",
        ),
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        check(
            metavar="[WHAT=]LIMIT",
            help="How far the engine's outputs may differ from the reference. 0.05 applies to every float output, "
            "logits=0.01 to one output, and detections=0.2 to one comparator.",
        ),
    ] = None,
    task: Annotated[
        str | None,
        picture(
            help=f"The model's preprocessing and postprocessing: yolo, {', '.join(TASKS)}. "
            "Default: read from the model's metadata, or else raw."
        ),
    ] = None,
    labels: Annotated[
        Path | None, picture(help="A file of class names, such as a data.yaml or a text file with one name per line.")
    ] = None,
    encoding: Annotated[str | None, picture(help="The encoding of the --labels file, if it is not UTF-8.")] = None,
    size: Annotated[
        str | None, picture(metavar="WxH", help="The input's width and height, for a model that accepts any size.")
    ] = None,
    resize: Annotated[
        Resize | None, picture(help="How a picture is fitted to the input size. Default: depends on the task.")
    ] = None,
    filter: Annotated[
        Filter | None, picture(help="The library whose bilinear resize the model was trained with.")
    ] = None,
    crop_share: Annotated[
        float | None, picture(help="The fraction of the shorter side that --resize crop keeps, such as 0.875.")
    ] = None,
    pad: Annotated[int | None, picture(help="The grey value of the letterbox padding, from 0 to 255.")] = None,
    color: Annotated[Color | None, picture(help="The channel order that the model expects.")] = None,
    layout: Annotated[
        Layout | None, picture(help="The layout of the input tensor. Default: inferred from its shape.")
    ] = None,
    scale: Annotated[
        str | None,
        picture(metavar="1/255", help="The scale in the normalisation: input = (pixel * scale - mean) / std."),
    ] = None,
    mean: Annotated[
        str | None, picture(metavar="A,B,C", help="The mean to subtract. Give one value, or one for each channel.")
    ] = None,
    std: Annotated[
        str | None,
        picture(metavar="A,B,C", help="The standard deviation to divide by. Give one value, or one for each channel."),
    ] = None,
    keypoints: Annotated[
        str | None,
        picture(
            metavar="17x3", help="The number of keypoints of a pose model, then x3 if they have a score or x2 if not."
        ),
    ] = None,
    head: Annotated[
        list[str] | None, picture(help="Decode only this output of a classifier. Default: all of its outputs.")
    ] = None,
    activation: Annotated[
        Activation | None,
        picture(help="The function that turns a classifier's output into scores. Default: inferred from the graph."),
    ] = None,
    threshold: Annotated[
        float | None, picture(help="The confidence threshold. Predictions with a lower score are dropped.")
    ] = None,
    overlap: Annotated[float | None, picture(help="The IoU threshold of NMS.")] = None,
    max_results: Annotated[
        int | None, picture(help="The maximum number of classes or boxes returned for one picture.")
    ] = None,
    max_per_class: Annotated[int | None, picture(help="The maximum number of boxes returned for each class.")] = None,
    onnx: Annotated[Path | None, trtexec(help="The ONNX model, in place of the file argument.")] = None,
    min_shapes: Annotated[
        str | None, trtexec("--minShapes", metavar="IN:SHAPE,...", help="The minimum input shapes.")
    ] = None,
    opt_shapes: Annotated[
        str | None,
        trtexec("--optShapes", "--shapes", metavar="...", help="The input shapes to optimise the engine for."),
    ] = None,
    max_shapes: Annotated[str | None, trtexec("--maxShapes", metavar="...", help="The maximum input shapes.")] = None,
    fp16: Annotated[bool, trtexec("--fp16", help="The same as --precision fp16.")] = False,
    int8: Annotated[bool, trtexec("--int8", "--best", help="The same as --precision int8.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload an ONNX model as a new version. Nothing reaches a device until you start a rollout."""
    if file and file.suffix.lower() == ".toml" and not config:
        file, config = None, file
    spelt = "int8" if int8 else "fp16" if fp16 else precision
    if precision not in (None, spelt) or (file and onnx):
        raise JetfleetError(
            "The precision or the model is given twice.",
            "Give either --precision or --fp16/--int8, and either a file argument or --onnx.",
        )
    flags = {
        key: value for key, value in context.params.items() if key in Description.model_fields.keys() - {"base"}
    } | {
        "from": base,
        "head": head or None,
        "model": file or onnx,
        "deepstream_config": deepstream_config,
        "precision": spelt,
        "shape": [*(shape or ()), *from_trtexec(min_shapes, opt_shapes, max_shapes)] or None,
        "tolerance": tolerance or None,
        "labels": labels,
    }
    name, model, description, ignored = describe_version(flags, config)
    request = (uploads := Uploads()).request(name, model, description, remark)
    # Where the task comes from the model or an earlier version, only the server can tell which flags it uses.
    if description.task or not (description.base or request.metadata or (model and metadata.in_onnx(model))):
        _refuse_unused_flags(description, flags)
    if not isinstance(description.labels, Path):
        refuse_unused("without --labels", encoding=encoding)
    if ignored:
        note(f"Ignored in {description.deepstream_config}: {', '.join(ignored)}.")
    with Api() as api:
        pushed = uploads.push(api, request)
    for warning in (*pushed.warnings, *forecast_lines(pushed.check)):
        note(f"warning: {warning}")
    print_json(pushed) if as_json else _tell(pushed)


def _refuse_unused_flags(description: Description, flags: dict[str, Any]) -> None:
    task, used = description.task or RAW, {"threshold", "max_results"}
    used |= {"overlap", "max_per_class"} if finds_boxes(task) else {"activation"}
    used |= {"head"} if task == CLASSIFICATION else {"keypoints"} if task == "yolo" or "pose" in task else set()
    decoding = ("threshold", "max_results", "activation", "overlap", "max_per_class", "head", "keypoints")
    refuse_unused(f"with --task {task}", **{name: flags[name] for name in decoding if task == RAW or name not in used})
    resize = description.resize or (None if description.base else defaults_of(task).resize)
    if resize and not resize.startswith("letterbox"):
        refuse_unused("without --resize letterbox", pad=flags["pad"])
    if resize and resize != "crop":
        refuse_unused("without --resize crop", crop_share=flags["crop_share"])


def _tell(pushed: PushView) -> None:
    reference, task = pushed.manifest.reference, pushed.manifest.task
    if not pushed.created:
        say(f"{reference} is already exactly this, so no version was added.")
    else:
        say(f"Pushed {reference}: {decimal(pushed.size)}, {pushed.precision}, {evidence(pushed.manifest.proof)}.")
    if pushed.accuracy:
        say(f"On the test set: {accuracy_text(pushed.accuracy)}")
    if not pushed.created:
        return
    if task.preprocessing:
        note(f"Pictures for {task.kind}: {preprocessing_text(task.preprocessing)}.")
    for source, settings in pushed.sources.items():
        note(f"From {source}: {', '.join(settings)}.")
    note(f"Next: jetfleet rollout start {reference} --wait")
