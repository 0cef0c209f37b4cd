"""What must hold whatever goes wrong."""

import sqlite3
import threading
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import psycopg
import tomli

from jetfleet_client import Client, InferenceError
from jetfleet_protocol.messages import CAPTURES_STREAM
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.models import X


class Versions:
    """Version n multiplies by n + 1. A bad one is pushed with answers that it does not give."""

    def __init__(self, site):
        self._site, self.latest, self.bad = site, 0, set()

    def push(self, bad=False):
        folder, self.latest = self._site.folder, self.latest + 1
        self.bad |= {self.latest} if bad else set()
        wrong = ("--samples", models.npz(folder, **X), "--expected", models.npz(folder, y=-X["x"])) if bad else ()
        return self._site.push(models.scaler(folder, self.latest + 1), *wrong)


class Application(threading.Thread):
    """Asks a device all the time. No answer may be wrong, and none may be missing unless that is excused."""

    def __init__(self, device, name, versions, pause_s=0.02):
        super().__init__()
        self.answers, self.version, self.violations = 0, None, []
        self._device, self._model, self._versions, self._pause_s = device, name, versions, pause_s
        self._done, self._excused = threading.Event(), False

    def __enter__(self):
        self.start()
        self.await_answer()
        return self

    def __exit__(self, failed, *_):
        self._done.set()
        self.join()
        assert failed or self.violations == []

    @contextmanager
    def excused(self):
        self._excused = True
        yield
        self.await_answer()
        self._excused = False

    def await_answer(self):
        before = self.answers
        wait_for(lambda: self.answers > before + 1, f"{self._device.id} to answer")
        assert self.violations == []

    def run(self):
        with Client(self._device.state, reconnect_for=0) as client:
            while not self._done.wait(self._pause_s):
                try:
                    result = client.infer(self._model, X)
                except InferenceError as error:
                    self.violations += [repr(error)] * (not self._excused)
                    continue
                if result.version in self._versions.bad or (result.outputs["y"] != (result.version + 1) * X["x"]).any():
                    self.violations.append(f"version {result.version} gave {result.outputs}")
                self.answers, self.version = self.answers + 1, result.version


class Camera(threading.Thread):
    """Writes numbered files into each device's folder. Each must give exactly one stored result, and the right one."""

    def __init__(self, site):
        super().__init__()
        self._site, self._done, self.written = site, threading.Event(), 0
        for device in site.devices:
            (folder := site.folder / f"inbox-{device.id}").mkdir()
            device.configure(sources={"inbox": folder})

    def __enter__(self):
        site = self._site
        site.fleet.cli(
            "job", "add", site.name, "--model", site.name, "--source", "inbox", "--every", "0.5s", *site.select
        )
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(0.2):
            for device in self._site.devices:
                np.save(device.settings["sources"]["inbox"] / f"{self.written}.npy", X["x"] + self.written)
            self.written += 1

    def check(self):
        self.__exit__()
        expected = Counter((device.id, f"{n}.npy") for device in self._site.devices for n in range(self.written))
        results, after = [], 0

        def all_stored():
            nonlocal after
            page = self._site.fleet.get("results", job=self._site.name, after=after, limit=10_000)
            results.extend(result for result in page if "frame" in result)
            after = page[-1]["id"] if page else after
            return not page and {(r["device"], r["frame"]) for r in results} >= expected.keys()

        wait_for(all_stored, "a result for every file")
        assert Counter((result["device"], result["frame"]) for result in results) == expected
        for result in results:
            right = (result["version"] + 1) * (X["x"] + int(result["frame"].removesuffix(".npy")))
            assert result["outputs"]["y"]["values"] == right.ravel().tolist()


class ResultCounts:
    """Every record that was seen committed on a device is stored exactly once, or counted as dropped."""

    def __init__(self, fleet):
        self._fleet, self.committed = fleet, set()

    def look(self, device):
        self.committed |= (unsent := {(device.id, *row) for row in device.outbox() or ()})
        return unsent

    def check(self, may_drop=False):
        def all_heard():
            heard = {row[:2]: row[2] for row in self.ask("SELECT device_id, id, sequence FROM stream")}
            return all(heard.get(record[:2], 0) >= record[2] for record in self.committed)

        wait_for(all_heard, "the server to hear of every committed record")
        stored = Counter(self.ask("SELECT device_id, stream, sequence FROM storedrecord"))
        assert max(stored.values()) == 1
        assert may_drop or self.committed <= stored.keys()
        # Captured frames go to a table of their own, from which other tests of this fleet delete them.
        unaccounted = f"""SELECT id FROM device WHERE (SELECT coalesce(sum(sequence), 0) FROM stream
            WHERE device_id = device.id AND stream.id NOT LIKE '%{CAPTURES_STREAM}')
            != records_dropped + (SELECT count(*) FROM storedrecord WHERE device_id = device.id)"""
        assert self.ask(unaccounted) == []

    def ask(self, query):
        if url := tomli.loads((self._fleet.home / "server.toml").read_text()).get("database"):
            with psycopg.connect(url) as connection:
                return connection.execute(query).fetchall()
        with closing(sqlite3.connect(self._fleet.home / "server.db")) as database:
            return database.execute(query).fetchall()
