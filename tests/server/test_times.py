from datetime import datetime, timezone
from zoneinfo import ZoneInfo

import pytest

from jetfleet_protocol.window import Window
from jetfleet_server.core.times import moment

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime(2026, 12, 31, 12, tzinfo=BERLIN)  # a Thursday


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *(("2h", "2026-12-31 10:00"), ("2 days ago", "2026-12-29 12:00"), ("Yesterday", "2026-12-30 00:00")),
        *(("yesterday 2pm", "2026-12-30 14:00"), ("09:30", "2026-12-31 09:30"), ("tuesday", "2026-12-29 00:00")),
        *(("last Tuesday", "2026-12-29 00:00"), ("thu", "2026-12-31 00:00"), ("last thursday", "2026-12-24 00:00")),
        *(("fri 14:00", "2026-12-25 14:00"), ("2026-01-02", "2026-01-02 00:00"), (" 2026/12/22 ", "2026-12-22 00:00")),
        *(("22.12.2026", "2026-12-22 00:00"), ("12/22/2026", "2026-12-22 00:00"), ("Dec 2", "2026-12-02 00:00")),
        *(("2 December 2026, 14:30", "2026-12-02 14:30"), ("2026-12-22T14:30Z", "2026-12-22 15:30")),
    ],
)
def test_a_time_as_people_type_it(text, meant):
    assert f"{moment(text, NOW, BERLIN).astimezone(BERLIN):%Y-%m-%d %H:%M}" == meant


def test_until_a_date_includes_that_day_and_a_date_with_no_year_is_past():
    ends = [moment(text, NOW, BERLIN, end_of_day=True).astimezone(BERLIN) for text in ("Dec 22", "Dec 22 2pm")]
    assert [f"{end:%d %H:%M:%S}" for end in ends] == ["22 23:59:59", "22 14:00:00"]
    assert moment("Dec 22", datetime(2027, 1, 5, tzinfo=BERLIN), BERLIN).year == 2026


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2026", "could be 2026-01-02 or 2026-02-01"),
        ("2026-10-25 02:30", "came twice"),
        ("14:30 UTC+2", "two ways"),
        *((text, "names a month but no day") for text in ("2026-11", "november", "Nov 2026")),
        *(
            (text, "is not a date or a time")
            for text in ("", "5", "soon", "2026-02-30", "14:30 PST", "last week", "9" * 99)
        ),
    ],
)
def test_an_ambiguous_or_wrong_time_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        moment(text, NOW, BERLIN)


@pytest.mark.parametrize(
    ("window", "after", "opens"),
    [
        ("02:00-04:00", "2027-03-27 12:00", "2027-03-28 01:00"),  # 02:00 is skipped, and it opens at 03:00
        ("02:00-04:00", "2027-03-28 12:00", "2027-03-29 00:00"),
        ("sun 02:00-02:30", "2027-03-27 12:00", "2027-04-04 00:00"),  # the whole of it is skipped
        ("02:00-02:30", "2026-10-25 00:45", "2026-10-25 01:00"),  # that half hour comes twice
        ("02:00-04:00", "2026-10-25 12:00", "2026-10-26 01:00"),
    ],
)
def test_a_window_follows_the_wall_clock_when_the_clocks_change(window, after, opens):
    start = datetime.fromisoformat(after).replace(tzinfo=timezone.utc)
    assert f"{Window.from_text(f'{window} Europe/Berlin').next_open(start):%Y-%m-%d %H:%M}" == opens
