"""One immutable model version: its files, how to build it, and how to tell that the build is right."""

from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import Field, field_validator

from jetfleet_client.vision import settings
from jetfleet_client.vision.geometry import Spec, request_shapes
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.names import Name, Sha256

Precision = Literal["fp32", "fp16", "int8"]
Layout = Literal["nchw", "nhwc"]
Color = Literal["rgb", "bgr", "grey"]
Activation = Literal["none", "softmax", "sigmoid"]
Resize = Literal["stretch", "letterbox", "letterbox-corner", "crop"]
Filter = Literal["opencv", "pillow"]
Shape = tuple[int, ...]
Release = tuple[int, int]


class File(Value):
    name: str = Field(max_length=255)
    sha256: Sha256
    size: int = Field(ge=0)

    @field_validator("name")
    @classmethod
    def _stay_inside_folder(cls, name: str) -> str:
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
            raise ValueError("a file name must be relative and stay inside the model's folder")
        return name


class TensorSpec(Value):
    name: str
    dtype: str  # NumPy's name for it
    shape: Shape | None = None  # -1 is a dynamic dimension; None is an unknown rank


class ShapeRange(Value):
    min: Shape
    opt: Shape
    max: Shape

    def admits(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


Profile = dict[str, ShapeRange]


class Recipe(Value):
    """Everything about a build that the operator decides."""

    precision: Precision = "fp32"
    profiles: tuple[Profile, ...] = ()
    dla_core: int | None = None
    library_tactics: bool = False
    calibration_cache: File | None = None

    def smallest_batch(self, spec: TensorSpec) -> int:
        sizes = [profile[spec.name].min[0] for profile in self.profiles if spec.name in profile]
        return min(sizes, default=max(1, spec.shape[0]) if spec.shape else 1)


class Graph(Value):
    """The model as ONNX. The first file is the graph; any others hold its weights."""

    purpose: str = "original"
    files: tuple[File, ...] = Field(min_length=1)
    precision: Precision = "fp32"  # what the graph itself declares
    since: Release | None = None
    before: Release | None = None
    keep_fp32: tuple[str, ...] = ()  # tensors that would overflow FP16

    def is_meant_for(self, tensorrt: Release) -> bool:
        return (self.since is None or self.since <= tensorrt) and (self.before is None or tensorrt < self.before)


class Comparator(Value):
    """One comparison of an engine's answers with the reference: of one output, or of the decoded predictions."""

    kind: str
    output: str | None = None
    limit: float = Field(ge=0)  # the worst sample's relative error, or the share that may be wrong
    median: float | None = None
    margin: float = 0  # by how much scores may differ
    overlap: float = 0.5
    k: int = 1

    @property
    def title(self) -> str:
        return f"{self.output} by channel" if self.kind == "channels" else self.output or self.kind


class Proof(Value):
    """Inputs, and the outputs that a right engine gives for them."""

    samples: File
    expected: File
    count: int
    real: bool  # False when the samples can prove only that the engine runs
    comparators: tuple[Comparator, ...] = Field(min_length=1)


class Preprocessing(Value):
    """input = (pixel * scale - mean) / std, for pixels from 0 to 255."""

    width: int = Field(gt=0)
    height: int = Field(gt=0)
    resize: Resize = "stretch"
    filter: Filter = "pillow"  # which is all that the first release had
    truncate: bool = False  # the resized picture's sides are rounded down, as in torchvision and YOLOX
    crop_share: float = Field(default=1.0, gt=0, le=1)  # of the shorter side, which a crop keeps
    pad: int = 0
    layout: Layout = "nchw"
    color: Color = "rgb"
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def plain(self) -> settings.Preprocessing:
        return settings.Preprocessing(**self.model_dump())


class BoxLimits(Value):
    """Which boxes are reported, in the picture's pixels. Zero is no limit."""

    min_width: float = Field(default=0, ge=0)
    min_height: float = Field(default=0, ge=0)
    max_width: float = Field(default=0, ge=0)
    max_height: float = Field(default=0, ge=0)
    top: float = Field(default=0, ge=0)  # a band at that edge, which a box may not enter
    bottom: float = Field(default=0, ge=0)
    clip: bool = False  # a box that enters a band is cut there, not dropped


class Decoding(Value):
    activation: Activation = "none"  # what turns a classifier's or a segmenter's output into scores
    threshold: float = 0
    class_thresholds: dict[int, float] = Field(default_factory=dict)
    overlap: float = 0.45  # for NMS
    max_results: int = 5
    max_per_class: int | None = None
    box_limits: BoxLimits | None = None
    class_box_limits: dict[int, BoxLimits] = Field(default_factory=dict)  # in place of the above
    keypoints: tuple[int, int] = (17, 3)  # their number, and the values of each
    heads: dict[str, Activation] = Field(default_factory=dict)  # a classifier's outputs; with none, only its first


class Task(Value):
    """What the tensors mean."""

    kind: str = "raw"
    preprocessing: Preprocessing | None = None
    decoding: Decoding = Decoding()
    labels: File | None = None

    @property
    def takes_pictures(self) -> bool:
        return self.kind != "raw" and self.preprocessing is not None

    def plain(self) -> settings.Task:
        return settings.task_from(self.for_client())

    def for_client(self) -> dict[str, Any]:
        """Give only what is set, so that a client from before a field was added can refuse a version that uses it."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"labels"})


class Manifest(Value):
    name: Name
    version: int = Field(ge=1)
    digest: Sha256  # identifies the content; a restored server can reuse a version number
    original: Graph
    variants: tuple[Graph, ...] = ()
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    recipe: Recipe
    proof: Proof
    task: Task = Task()
    fp32_retry: bool = False  # where the recipe's precision fails, FP32 is tried

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.version}"

    @property
    def companions(self) -> tuple[File, ...]:
        """The files that a device needs whichever graph it builds."""
        files = (self.proof.samples, self.proof.expected, self.task.labels, self.recipe.calibration_cache)
        return tuple(file for file in files if file)

    @property
    def files(self) -> tuple[File, ...]:
        return (*(file for graph in (self.original, *self.variants) for file in graph.files), *self.companions)

    @property
    def picture_inputs(self) -> list[Spec]:
        """The names, types and shapes of a request for one picture. There are none without preprocessing."""
        if self.task.preprocessing is None:
            return []
        inputs, batch = [spec.model_dump() for spec in self.inputs], self.recipe.smallest_batch(self.inputs[0])
        return request_shapes(self.task.preprocessing.plain(), inputs, batch)

    def graphs_for(self, tensorrt: Release | None) -> list[Graph]:
        """The graphs that this TensorRT could build, best first. Other backends take the original."""
        if tensorrt is None:
            return [self.original]
        meant = [graph for graph in self.variants if graph.is_meant_for(tensorrt)]
        return [*meant, self.original, *(graph for graph in self.variants if graph not in meant)]


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "any shape"
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"
