"""A push without a server: the command's own reading of files, then the intake, in this process."""

import tempfile
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.storage import link_or_copy
from jetfleet_server.intake.main import examine
from jetfleet_server.intake.workspace import Job, Workspace
from jetfleet_server.modelfiles.description import describe_version
from jetfleet_server.models.gathering import Gathered


class Pushed:
    def __init__(self, model, config=None, scratch=None, base=None, **flags):
        """`base` is an earlier Pushed, for --from."""
        flags |= {"from": "m:1"} if base else {}
        request = (uploads := Gathered()).request(*describe_version({"model": model, "name": "m"} | flags, config)[:3])
        self._workspace = Workspace(Path(tempfile.mkdtemp(dir=scratch or (model or config).parent)))
        for file in request.uploads:
            if not self._workspace.path(file).exists():
                link_or_copy(uploads.paths[file.sha256], self._workspace.path(file))
        for file in base.manifest.files if base else ():
            if not self._workspace.path(file).exists():
                link_or_copy(base.path(file), self._workspace.path(file))
        self._workspace.write_job(Job(request=request, base=base and base.manifest))
        outcome = examine(self._workspace)
        if outcome.manifest is None:
            raise JetfleetError(outcome.cause, outcome.remedy)
        self.manifest, self.survey, self.warnings = outcome.manifest, outcome.survey, " ".join(outcome.warnings)

        self.sources = outcome.sources

    def path(self, file):
        return self._workspace.path(file)

    def graph(self, purpose):
        """The graph, and its path with its weights beside it as a device lays them out."""
        graph = next(g for g in (self.manifest.original, *self.manifest.variants) if g.purpose == purpose)
        folder = Path(tempfile.mkdtemp(dir=self._workspace.root))
        for file in graph.files:
            link_or_copy(self.path(file), folder / file.name)
        return graph, folder / graph.files[0].name

    @property
    def labels(self):
        return self.path(self.manifest.task.labels).read_text().splitlines()
