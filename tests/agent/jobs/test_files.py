"""Each file or video frame of a job gives exactly one stored result, or one error that names it."""

import io
import json
import os
import re
import sqlite3
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from jetfleet_agent.jobs import folder, progress
from jetfleet_agent.jobs.progress import Progress
from jetfleet_agent.jobs.run import Run
from jetfleet_agent.rules import settling
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.outbox import Outbox
from jetfleet_client import BadInput, Rebuilding, Unavailable
from jetfleet_client.connection import ENDED_DURING_REQUEST
from jetfleet_client.errors import error_for
from jetfleet_protocol.jobs import Job
from tests.support.fleet import wait_for
from tests.support.values import manifest


class Model:
    """In the serving process's place: it answers with the red of a picture's top left pixel."""

    error = None

    def require_active(self, name):
        return SimpleNamespace(manifest=manifest())

    def ask(self, name, content):
        if self.error:
            raise self.error
        found = [{"label": int(content.array[0, 0, content.color.index("r")]), "score": 1}]
        return {"type": "inference", "predictions": found, "latency_ms": 0}, None


class Agent:
    def __init__(self, state):
        self.state, self.model, self.stored, self.limit = state, Model(), [], None
        self.source = state / "inbox"
        self.source.mkdir()
        self.start()

    def start(self):
        self.database = Database(self.state / "agent.db")
        self.outbox = Outbox(self.database, self.limit)
        job, done = (
            Job(name="j", model="m", source="s", every_s=1),
            Progress("j", self.database, self.outbox, self.state),
        )
        self.run = Run(job, {"s": str(self.source)}, done, self.model, self.outbox, lambda: False)

    def crash(self):
        self.database.close()
        self.start()

    def turn(self, times=1):
        for _ in range(times):
            self.run.turn()
        self.outbox.flush()
        while batch := self.outbox.oldest():
            self.stored += [record.body for record in batch.records]
            self.outbox.acknowledge(batch.stream, batch.records[-1].sequence)
        return [(r["frame"], r.get("error") or r["predictions"][0]["label"]) for r in self.stored if "frame" in r]

    def drop(self, name, red=1, content=None):
        (path := self.source / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(red) if content is None else content)
        os.utime(path, (red, red))
        return path


def picture(red, form="PNG"):
    Image.new("RGB", (32, 32), (red, 9, 9)).save(content := io.BytesIO(), form)
    return content.getvalue()


def clip(path, levels):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 64))
    noise = np.random.default_rng(0).integers(0, 255, (32, 64, 3), np.uint8)
    for level in levels:
        writer.write(np.concatenate([np.full((32, 64, 3), level, np.uint8), noise]))
    writer.release()
    return path.read_bytes()


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.setattr(settling, "SETTLING_S", 0)
    monkeypatch.setattr(folder, "REST_PER_SCAN", 0)
    yield (made := Agent(tmp_path))
    made.database.close()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("CLOSED_S", "UNSURE_S"):
        monkeypatch.setattr(settling, name, 0)


def test_a_backlog_larger_than_the_queue_is_done_whole_and_oldest_first(agent, monkeypatch):
    monkeypatch.setattr(folder, "SORTED_AT_ONCE", 60)
    expected = [(f"{number % 3}/{number}.JFIF", number) for number in range(250)]
    for name, red in reversed(expected):
        agent.drop(name, red)
    assert agent.turn() == expected
    agent.crash()
    assert agent.turn() == expected


def test_a_crash_keeps_a_files_progress_and_result_together(agent):
    agent.drop("committed.png", 1)
    agent.run.turn()
    agent.outbox.flush()
    agent.drop("held.png", 2)
    agent.run.turn()
    agent.crash()
    assert agent.turn() == [("committed.png", 1), ("held.png", 2)]


def test_an_unmounted_share_and_a_move_repeat_nothing_and_a_rewritten_file_is_new(agent):
    path = agent.drop("a.png")
    agent.turn()
    agent.source.rename(away := agent.state / "away")
    agent.turn()
    assert "No such file" in agent.run.status.problem
    agent.source.mkdir()
    agent.turn()
    away.rename(agent.source)
    (agent.source / "done").mkdir()
    path.rename(agent.source / "done/a.png")
    assert agent.turn() == [("a.png", 1)]
    agent.drop("done/a.png", 2)
    agent.drop("copy/a.png", 2)
    assert agent.turn()[1:] == [("copy/a.png", 2), ("done/a.png", 2)]


def test_only_files_that_stay_away_are_forgotten(agent, monkeypatch):
    monkeypatch.setattr(folder, "FIRST_SWEEP_S", 0)
    monkeypatch.setattr(folder, "SWEEP_INTERVAL_S", 0)
    paths = [agent.drop(name) for name in ("back.png", "gone.png", "stays.png")]
    agent.turn()
    for path, sweeps in zip(paths, (progress.MISSES_BEFORE_FORGETTING - 1, 99), strict=False):
        path.unlink()
        agent.turn(sweeps)
        agent.drop(path.name)
    assert [name for name, _ in agent.turn()[3:]] == ["gone.png"]


@pytest.mark.parametrize("stays_open", [True, False])
def test_a_preallocated_file_waits_for_its_writer(agent, monkeypatch, stays_open):
    monkeypatch.setattr(settling, "CLOSED_S", 0 if stays_open else 3600)
    content = picture(200, "BMP")
    with (path := agent.source / "a.bmp").open("wb", buffering=0) as file:
        file.truncate(len(content))
        file.write(content[:1500])
        stays_open or file.close()
        assert agent.turn(3) == []
    path.write_bytes(content)
    assert agent.turn() == [("a.bmp", 200)]


def test_each_bad_file_gets_one_error_that_names_it_and_the_rest_are_counted(agent, impatient):
    agent.drop("huge.png", 1, bytes(33 << 20))
    agent.drop("cut.jpg", 2, picture(2, "JPEG")[:200])
    agent.drop(os.fsdecode(b"caf\xe9.png"), 3)
    agent.drop("camera.log", 4, b"started")
    for name in (".hidden.png", "a.png.part"):
        agent.drop(name)
    os.mkfifo(agent.source / "pipe.png")
    (agent.source / "loop").symlink_to(agent.source)
    agent.turn()
    agent.drop("camera.log", 5, b"started, stopped")
    agent.run.summarise()
    (huge, cut, odd, log) = agent.turn()
    assert (huge[0], cut[0], odd, log[0]) == ("huge.png", "cut.jpg", ("caf\\xe9.png", 3), "camera.log")
    assert ("over 32 MiB" in huge[1], "as an image" in cut[1], agent.run.status.state) == (True, True, "running")
    assert agent.stored[-1].items() >= {"frames": 1, "errors": 3, "ignored": 4, "backlog": 0}.items()


def test_files_wait_out_a_rebuild_and_a_bad_one_shows_until_a_good_one_comes(agent):
    states = []
    for red, error in enumerate([Rebuilding(""), None, BadInput("wrong"), None, None]):
        red == 3 or agent.drop(f"{red}.png", red)
        agent.model.error = error
        found = agent.turn()
        states.append(agent.run.status.state)
    assert found == [("0.png", 0), ("1.png", 1), ("2.png", "wrong"), ("4.png", 4)]
    assert states == ["failing", "running", "failing", "failing", "running"]


@pytest.mark.parametrize("kind", ["out_of_memory", "gpu_fault", "build_only", "damaged"])
def test_files_wait_out_a_fault_of_the_device(agent, kind):
    expected = [(agent.drop(f"{red}.png", red).name, red) for red in (1, 2, 3)]
    agent.model.error = error_for(kind, "Not now.")
    assert (agent.turn(2), agent.run.status.state) == ([], "failing")
    agent.model.error = None
    assert agent.turn() == expected


@pytest.mark.parametrize("error", [Unavailable(ENDED_DURING_REQUEST), error_for("gpu_fault", "Illegal address.")])
def test_a_file_that_keeps_crashing_the_model_gets_an_error(agent, error):
    agent.drop("a.png")
    agent.model.error = error
    assert (agent.turn(2), agent.turn()) == ([], [("a.png", str(error))])


def test_files_wait_while_the_outbox_is_full_and_telemetry_pushes_none_out(agent):
    agent.limit = 4000
    agent.crash()
    expected = [(agent.drop(f"{number}.png", number).name, number) for number in range(130)]
    agent.run.turn()
    assert str(agent.run.status).startswith("waiting, about 100 files to go: It waits")
    for _ in range(100):
        agent.outbox.append("telemetry", {"text": "x" * 100})
    assert wait_for(lambda: len(found := agent.turn()) >= len(expected) and found) == expected


def test_nothing_is_sent_from_memory_that_a_restart_would_repeat(agent):
    agent.drop("a.png")
    agent.run.turn()
    agent.database._connection.execute("PRAGMA query_only=ON")
    assert (agent.turn(), agent.database.in_memory) == ([], True)
    assert agent.turn() == []
    assert agent.run.status.state == "waiting"
    agent.database.tend()
    assert agent.turn() == [("a.png", 1)]
    agent.crash()
    assert agent.turn() == [("a.png", 1)]


def test_the_state_folder_of_format_1_keeps_its_done_files(agent):
    stat = agent.drop("old one.png").stat()
    (agent.state / "j.json").write_text(json.dumps([f"{stat.st_mtime_ns} {stat.st_size} old one.png"]))
    agent.database.close()
    with sqlite3.connect(agent.state / "agent.db") as old:
        old.executescript("DROP TABLE progressrow; DROP INDEX outbox_order; PRAGMA user_version=1")
    old.close()
    agent.start()
    agent.drop("new.png", 2)
    assert agent.turn() == [("new.png", 2)]
    assert not (agent.state / "j.json").exists()


def frames(found):
    return [(name, round(level / 5)) for name, level in found if not isinstance(level, str)]


def test_a_video_goes_on_after_a_restart_is_not_replayed_and_another_in_its_place_is_new(agent):
    agent.source = agent.state / "clip.avi"
    content, expected = clip(agent.source, range(0, 200, 5)), [(f"frame {n + 1}", n) for n in range(40)]
    for turns in (1, 24, 20, 5):
        agent.crash()
        found = agent.turn(turns)
    agent.source.write_bytes(content)
    assert (frames(found), frames(agent.turn(3)), agent.run.status.state) == (expected, expected, "finished")
    clip(agent.source, [0, 50, 100])
    assert frames(agent.turn(5))[40:] == [("frame 1", 0), ("frame 2", 10), ("frame 3", 20)]


@pytest.mark.parametrize("preallocated", [False, True])
def test_a_half_copied_video_is_not_finished_and_goes_on_when_the_rest_comes(agent, impatient, preallocated):
    agent.source = agent.state / "clip.avi"
    content = clip(agent.source, range(0, 200, 5))
    half = content[: len(content) // 2]
    agent.source.write_bytes(half.ljust(len(content) * preallocated, b"\0"))
    for _ in range(2):
        agent.crash()
        *some, (name, error) = agent.turn(30)
        assert (agent.run.status.state, name) == ("waiting", "clip.avi")
        assert f"after frame {len(some)} of 40" in error
    agent.source.write_bytes(content)
    assert frames(agent.turn(30)) == [(f"frame {n + 1}", n) for n in range(40)]
    assert agent.run.status.state == "finished"


def test_a_damaged_frame_of_a_video_gets_an_error_and_the_rest_keep_their_numbers(agent, impatient):
    agent.source = agent.state / "clip.avi"
    content = bytearray(clip(agent.source, range(0, 200, 5)))
    starts = [found.start() for found in re.finditer(b"\xff\xd8\xff", content)]
    content[starts[9] : starts[10] - 8] = bytes(starts[10] - 8 - starts[9])
    agent.source.write_bytes(content)
    for turns in (10, 15, 30):
        agent.crash()
        found = agent.turn(turns)
    assert [name for name, level in found if isinstance(level, str)] == ["frame 10"]
    assert frames(found) == [(f"frame {n + 1}", n) for n in range(40) if n != 9]
    assert agent.run.status.state == "finished"
