"""Which file on the device a new one is likely to resemble."""

from collections.abc import Iterable, Set

from jetfleet_protocol.manifest import File, Manifest


def source_for(file: File, manifest: Manifest, earlier: Iterable[Manifest], held: Set[str]) -> File | None:
    """Its counterpart in an earlier version, or else in another graph of its own version."""
    graph = next((graph for graph in (manifest.original, *manifest.variants) if file in graph.files), None)
    if graph is None:
        return None
    others = [other for version in (*earlier, manifest) for other in (version.original, *version.variants)]
    for other in sorted(others, key=lambda other: other.purpose != graph.purpose):
        candidates = other.files[:1] if file == graph.files[0] else other.files
        best = max(candidates, key=lambda candidate: (candidate.name == file.name, candidate.size))
        if best.sha256 in held:
            return best
    return None
