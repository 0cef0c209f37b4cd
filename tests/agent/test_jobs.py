import os
from datetime import datetime

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from jetfleet_agent.config import Config
from jetfleet_agent.jobs import sources, video
from jetfleet_agent.jobs.runs import Run
from jetfleet_client import BadInput, Rebuilding
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import Job, trigger_for
from jetfleet_protocol.textfiles import validated


def cron(line):
    return trigger_for(Job(name="j", model="m", source="s", cron=line))


@pytest.mark.parametrize(
    ("line", "next_time"),
    [
        ("0 8 * * 0", "Sun 08:00"),
        ("0 8 * * 7", "Sun 08:00"),
        ("*/20 8-9 * * 1-5", "Mon 08:00"),
        ("5 8 * * Sat-Mon", "Sat 08:05"),
    ],
)
def test_cron_counts_weekdays_from_sunday(line, next_time):
    friday_noon = datetime(2026, 12, 25, 12).astimezone()
    assert f"{cron(line).get_next_fire_time(None, friday_noon):%a %H:%M}" == next_time


@pytest.mark.parametrize("line", ["* * * *", "61 * * * *", "0 8 1 * mon", "0 8 * * 8", "@daily", "0 0 31 2 *", ""])
def test_cron_lines_that_are_wrong_or_ambiguous_are_refused(line):
    with pytest.raises(ValidationError):
        cron(line)


def test_a_folder_skips_a_backlog_and_waits_for_a_file_that_is_being_written(tmp_path):
    for number in range(sources.MAX_BACKLOG + 3):
        (tmp_path / f"{number}.JPG").touch()
        os.utime(tmp_path / f"{number}.JPG", (number, number))
    (tmp_path / "notes.txt").touch()
    folder = sources.Folder(tmp_path, tmp_path / "memory")
    assert ([frame.name for frame in folder.frames()][:2], folder.skipped) == (["3.JPG", "4.JPG"], 3)
    assert list(folder.frames()) == []
    os.utime(tmp_path / "7.JPG", (999, 999))
    assert [frame.name for frame in folder.frames()] == ["7.JPG"]


class Model:
    """In the desk's place: it answers, or raises what it is told to."""

    def __init__(self):
        self.error, self.asked = None, []

    def require_active(self, name):
        pass

    def ask(self, name, prepare):
        if self.error:
            raise self.error
        self.asked.append(prepare.keywords["content"])
        return {"predictions": None}, None


def test_files_wait_out_a_rebuild_and_a_bad_one_shows_until_a_good_one_comes(tmp_path):
    def drop(name):
        (tmp_path / name).write_bytes(name.encode())
        os.utime(tmp_path / name, (1, 1))

    model, job = Model(), Job(name="j", model="m", source="s", every_s=1, sample=0)
    run, states = Run(job, {"s": str(tmp_path)}, tmp_path, model, None), []
    for name, error in [
        ("a.png", Rebuilding("")),
        ("b.png", None),
        ("c.png", BadInput("")),
        ("", None),
        ("d.png", None),
    ]:
        name and drop(name)
        model.error = error
        run.turn()
        states.append(run.status.state)
    assert model.asked == [b"a.png", b"b.png", b"d.png"]
    assert states == ["failing", "running", "failing", "failing", "running"]


def test_a_password_that_breaks_its_url_is_refused_without_being_shown():
    with pytest.raises(JetfleetError, match="%2F") as caught:
        validated(Config, {"sources": {"door": "http://viewer:Hunter2/x@camera/still"}}, "agent.toml")
    assert "Hunter2" not in str(caught.value)


def test_a_live_source_gives_a_settled_frame_and_is_opened_again_after_it_ends(tmp_path):
    writer = cv2.VideoWriter(str(path := tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (16, 16))
    for number in range(10):
        writer.write(np.full((16, 16, 3), 20 * number, np.uint8))
    writer.release()
    live = video.Live(str(path), stays_open=False)
    assert [next(live.frames()).content.getpixel((0, 0))[0] for _ in range(2)] == pytest.approx([100, 100], abs=5)
    with pytest.raises(JetfleetError, match="cannot open"):
        next(video.Live(str(tmp_path / "gone.avi"), stays_open=True).frames())
