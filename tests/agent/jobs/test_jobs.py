from datetime import datetime

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from jetfleet_agent.config import Config
from jetfleet_agent.jobs import video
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
    assert [next(live.frames()).content.array[0, 0, 2] for _ in range(2)] == pytest.approx([100, 100], abs=5)
    with pytest.raises(JetfleetError, match="cannot open"):
        next(video.Live(str(tmp_path / "gone.avi"), stays_open=True).frames())
