"""Whether a platform will parse a version, and if not, which node is in the way."""

from collections.abc import Mapping

from jetfleet_protocol.manifest import Manifest, Release
from jetfleet_protocol.status import Platform
from jetfleet_server.intake import operator_table
from jetfleet_server.intake.limits import LIMITS, SYMMETRIC_QDQ
from jetfleet_server.intake.operator_table import Survey, Use
from jetfleet_server.schemas.models import Forecast, Obstacle

YES, MAYBE, NO = "yes", "maybe", "no"
JETPACKS = {
    "4.6": "8.0",
    "4.6.1 to 4.6.6": "8.2",
    "5.0": "8.4",
    "5.1": "8.5",
    "6.0": "8.6",
    "6.1 and 6.2": "10.3",
    "7.0 and 7.1": "10.13",
    "7.2 and 7.2.1": "10.16",
    "7.2.2": "11.4",
}


def forecasts(manifest: Manifest, survey: Survey, platforms: Mapping[str, Platform]) -> list[Forecast]:
    """Forecast for each platform among these devices. A device whose runtime is broken is left out."""
    groups: dict[str, tuple[Platform, list[str]]] = {}
    for device, platform in sorted(platforms.items()):
        if platform.usable:
            groups.setdefault(platform.fingerprint, (platform, []))[1].append(device)
    found = [_forecast(manifest, survey, platform, str(platform), devices) for platform, devices in groups.values()]
    return sorted(found, key=lambda forecast: forecast.platform)


def forecasts_by_jetpack(manifest: Manifest, survey: Survey) -> list[Forecast]:
    def platform(version: str) -> Platform:
        return Platform(fingerprint="", usable=True, backend="tensorrt", version=version)

    return [
        _forecast(manifest, survey, platform(version), f"JetPack {jetpack}, TensorRT {version}", [])
        for jetpack, version in JETPACKS.items()
    ]


def _forecast(manifest: Manifest, survey: Survey, platform: Platform, title: str, devices: list[str]) -> Forecast:
    release = platform.tensorrt
    graph = manifest.graphs_for(release)[0]
    if graph.purpose not in survey.graphs:  # adopted after a restore
        return Forecast(platform=title, devices=devices, parses=MAYBE, graph=graph.purpose, obstacles=[], notes=[])
    operator_usage, notes = survey.graphs[graph.purpose], []
    if release is None:
        obstacles = [] if survey.runs_on_cpu else [_beyond_onnx_runtime(operator_usage.uses)]
    else:
        obstacles = [found for use in operator_usage.uses if (found := _obstacle(use, release, bool(platform.plugins)))]
        documented = max((o for since, o in operator_table.DOCUMENTED_OPSETS.items() if since <= release), default=0)
        if operator_usage.opset > documented:
            notes.append(
                f"Opset {operator_usage.opset} is past the {documented} that NVIDIA documents; that alone is no fault."
            )
    parses = NO if any(obstacle.certain for obstacle in obstacles) else MAYBE if obstacles else YES
    return Forecast(
        platform=title, devices=devices, parses=parses, graph=graph.purpose, obstacles=obstacles, notes=notes
    )


def _obstacle(use: Use, release: Release, has_plugins: bool) -> Obstacle | None:
    since, operator = use.since, use.operator
    if (since and since <= release) or (operator in operator_table.STOCK_PLUGINS and release < (11, 0)):
        return None
    lack = f"needs TensorRT {since[0]}.{since[1]}" if since else "has no known support in TensorRT"
    if use.form:
        limit = LIMITS[use.form]
        certain = limit.is_certain(release)
        lack = lack if certain else "fails in some TensorRT releases, perhaps in this one too"
        return _at(use, f"with {limit.text} {lack}", limit.remedy, certain)
    if use.introduced is None:
        if use.domain.startswith(("com.microsoft", "ai.onnx.")):
            return _at(use, "is ONNX Runtime's own", "Push the export itself, unoptimised.", certain=not has_plugins)
        # Many stock plugins are named like this, and which of them a release has varies.
        maybe = has_plugins or operator.endswith(("_TRT", "Plugin", "PluginDynamic")) or operator.startswith("TRT_")
        return _at(use, "needs a plugin", "List its library under plugins in the devices' agent.toml.", not maybe)
    if operator in operator_table.INTEGER_QUANTISED:
        return _at(use, lack, SYMMETRIC_QDQ, certain=not has_plugins)
    remedy = f"Export the model without that operator{', or upgrade JetPack' if since else ''}."
    # A plugin can stand in for any operator that the parser lacks.
    return _at(
        use, lack, remedy, certain=not (has_plugins or (operator in operator_table.DURING_10 and release >= (10, 0)))
    )


def _beyond_onnx_runtime(uses: tuple[Use, ...]) -> Obstacle:
    remedy = "Roll it out only to devices that have TensorRT."
    if foreign := next((use for use in uses if use.introduced is None and not use.form), None):
        return _at(foreign, "is unknown to ONNX Runtime", remedy)
    return Obstacle(
        operator="", node="", cause="The server's ONNX Runtime cannot load it.", remedy=remedy, certain=False
    )


def _at(use: Use, problem: str, remedy: str, certain: bool = True) -> Obstacle:
    more = f" and {use.count - 1} more" if use.count > 1 else ""
    cause = f"{use.operator} ({use.node!r}{more}) {problem}."
    return Obstacle(operator=use.operator, node=use.node, cause=cause, remedy=remedy, certain=certain)
