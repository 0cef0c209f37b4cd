"""Run the cases in a state folder of their own, beside whatever the device is serving."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from jetfleet_agent.config import Config
from jetfleet_agent.rules.engines import routes
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.steps import Activate, Build, Check
from jetfleet_agent.runtime.discovery import Discovery
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.selftest.cases import Case, precision_notes
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock, TogetherLock
from jetfleet_agent.work.builds import Builder
from jetfleet_agent.work.switch import Switch
from jetfleet_agent.work.timings import Timings
from jetfleet_agent.work.worker import RunningStep
from jetfleet_client import Client, InferenceError
from jetfleet_protocol.compare import WrongOutput, compare
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import File, Graph, Manifest, Proof
from jetfleet_protocol.storage import sha256_of
from jetfleet_protocol.tensors import write_series

REQUESTS = 200
START_TIMEOUT_S = 120
LOG_LINES = 15


class Outcome(Value):
    name: str
    failure: str | None = None
    log: str = ""
    precision: str | None = None
    notes: tuple[str, ...] = ()
    build_s: float | None = None
    error: float | None = None
    median_ms: float | None = None  # through the client
    p99_ms: float | None = None


class SelftestRunner:
    def __init__(self, layout: Layout, config: Config, found: Discovery, stack: ExitStack) -> None:
        self._layout, self._found, launcher = layout, found, Launcher(layout.run, config)
        self._cache = Cache(layout, stack.enter_context(closing(Database(layout.database))))
        timings = Timings(layout.timings, Credentials(layout), may_share=lambda: False)
        self._builder = Builder(layout, config, launcher, self._cache, timings)
        self._serving = ServingProcess(layout, launcher, True, config.request_deadline_s)
        stack.callback(self._serving.stop)
        locks = SwitchLock(layout.switch_lock), TogetherLock(layout.root)
        self._switch = Switch(config, self._serving, Slots(layout, config), self._cache, *locks)

    def try_out(self, case: Case) -> Outcome:
        try:
            return self._try_out(case, self._manifest(case))
        except (Failed, InferenceError, WrongOutput) as error:
            logs = (self._layout.build_log(case.name), self._layout.serving_log)
            lines = [line for path in logs if path.exists() for line in _tail(path)]
            return Outcome(name=case.name, failure=f"{getattr(error, 'kind', 'served')}: {error}", log="\n".join(lines))

    def _try_out(self, case: Case, manifest: Manifest) -> Outcome:
        started, build = time.monotonic(), Build(manifest, "", routes(manifest, self._found.platform)[0], 0, False)
        engine = self._builder.build(build, RunningStep(build), self._found, retrying=False)
        build_s, check = time.monotonic() - started, Check(manifest, "", engine)
        self._builder.check(check, RunningStep(check), self._found)
        self._await_serving()
        self._switch.activate(Activate(manifest, "", engine))
        with Client(str(self._layout.root)) as client:
            answers = [client.infer(case.name, sample).outputs for sample in case.samples]
            errors, times = compare(case.comparators, manifest.task, case.expected, answers), []
            for _ in range(REQUESTS):
                started = time.perf_counter()
                client.infer(case.name, case.samples[0])
                times.append(1000 * (time.perf_counter() - started))
        return Outcome(
            name=case.name,
            precision=engine.precision,
            notes=(*engine.notes, *precision_notes(engine.precision, max(errors.values()))),
            build_s=build_s,
            error=max(errors.values()),
            median_ms=statistics.median(times),
            p99_ms=statistics.quantiles(times, n=100, method="inclusive")[-1],
        )

    def _await_serving(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._serving.observe() is None:
            if time.monotonic() > deadline:
                raise Failed("crash", "The serving process does not start.")
            self._serving.start(self._found.runtime)
            time.sleep(0.1)

    def _manifest(self, case: Case) -> Manifest:
        graph, samples, expected = (self._layout.work / name for name in ("model.onnx", "samples.npz", "expected.npz"))
        graph.write_bytes(case.onnx)
        write_series(samples, case.samples)
        write_series(expected, case.expected)
        proof = Proof(
            samples=self._admit(samples),
            expected=self._admit(expected),
            count=len(case.samples),
            real=True,
            comparators=case.comparators,
        )
        return Manifest(
            name=case.name,
            version=1,
            digest=sha256_of(graph),
            original=Graph(files=(self._admit(graph),)),
            inputs=case.inputs,
            outputs=case.outputs,
            recipe=case.recipe,
            proof=proof,
        )

    def _admit(self, path: Path) -> File:
        file = File(name=path.name, sha256=sha256_of(path), size=path.stat().st_size)
        path.rename(self._cache.partial_path(file))
        self._cache.add_file(file)
        return file


@contextmanager
def runner_in(folder: Path, config: Config, found: Discovery) -> Iterator[SelftestRunner]:
    (layout := Layout(folder)).create()
    with ExitStack() as stack:
        yield SelftestRunner(layout, config.model_copy(update={"models": {}}), found, stack)


def _tail(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines()[-LOG_LINES:]
