"""Engines, the key that they are filed under, and the slots that name the active ones."""

from datetime import datetime
from typing import NamedTuple

from jetfleet_protocol.encoding import Value, digest_of
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.manifest import Graph, Manifest, Recipe
from jetfleet_protocol.quality import Scoring
from jetfleet_protocol.status import Failure, Past, Platform


class PassedCheck(Value):
    verdict: str
    errors: dict[str, float]
    latency_ms: float
    best_ms: float
    active_ms: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it); the active version's, by the Retime's work


class Engine(Value):
    build: str  # random; a rebuild can give the very same bytes
    key: str
    built_for: str = ""
    rebuild: int
    fingerprint: str
    plan: str  # SHA-256
    size: int
    precision: str
    notes: tuple[str, ...] = ()
    built_at: datetime
    passed: dict[str, PassedCheck] = {}  # noqa: RUF012 (likewise); by proof_key

    accuracy: dict[str, dict[str, float]] = {}  # noqa: RUF012 (likewise); by score_key

    def check_for(self, manifest: Manifest) -> PassedCheck | None:
        return self.passed.get(proof_key(manifest))


class Baseline(Value):
    fingerprint: str
    past: Past


class Reversion(Value):
    """An assignment that the device gave up by itself."""

    digest: str
    rollout: int
    failure: Failure


class Slot(Value):
    """One model name on this device. It holds whole manifests, so that a rebuild needs no server."""

    manifest: Manifest
    engine: Engine
    last_good: Manifest | None = None
    since: float = 0  # by the device's clock
    baseline: Baseline | None = None
    reversion: Reversion | None = None
    gates: Gates | None = None
    partners: tuple[str, ...] = ()  # the models that it switched together with, and goes back together with
    infinite: tuple[str, ...] | None = None  # outputs in which the reference has infinities; None until that is read


class Route(NamedTuple):
    """A graph and a recipe from which an engine can be built, with the cache key of that engine."""

    graph: Graph
    recipe: Recipe
    key: str


def routes(manifest: Manifest, platform: Platform) -> list[Route]:
    """List the ways to build a version by its own recipe, best first."""
    return _routes(manifest, manifest.recipe, manifest.graphs_for(platform.tensorrt), platform)


def retry_routes(manifest: Manifest, platform: Platform) -> list[Route]:
    """List the ways to build a version in FP32, if it allows that after its own precision has failed."""
    if not manifest.fp32_retry:
        return []
    recipe = manifest.recipe.model_copy(update={"precision": "fp32", "dla_core": None, "calibration_cache": None})
    graphs = [graph for graph in manifest.graphs_for(platform.tensorrt) if graph.precision == "fp32"]
    return _routes(manifest, recipe, graphs, platform)


def proof_key(manifest: Manifest) -> str:
    return digest_of(manifest.proof, manifest.task.model_copy(update={"labels": None}))[:16]


def score_key(manifest: Manifest, scoring: Scoring) -> str:
    return f"{manifest.digest[:16]}-{digest_of(scoring.part.sha256, scoring.classes)[:16]}"


def latest_accuracy(manifest: Manifest, engine: Engine) -> dict[str, float] | None:
    return next((own for key, own in reversed(engine.accuracy.items()) if key.startswith(manifest.digest[:16])), None)


def _routes(manifest: Manifest, recipe: Recipe, graphs: list[Graph], platform: Platform) -> list[Route]:
    """Give each graph its cache key. The key omits labels and samples, so changing only those reuses the engine."""
    calibration = (manifest.proof.samples.sha256, manifest.task.preprocessing) if recipe.precision == "int8" else None

    def key(graph: Graph) -> str:
        files = [file.sha256 for file in graph.files]
        return digest_of(files, graph.keep_fp32, recipe, calibration, platform.fingerprint)[:32]

    return [Route(graph, recipe, key(graph)) for graph in graphs]
