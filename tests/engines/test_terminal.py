"""Progress, as a log file gets it."""

import logging
from types import SimpleNamespace

from dfbnet.engines import terminal


def test_the_time_left_ignores_items_done_before_and_evens_out_bursts(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "dfbnet")
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)
    # Nine items cost nothing. Then each ten take a minute, in two uneven bursts.
    for item in terminal.track(range(100), "Scoring"):
        clock.now += {9: 30, 0: 30}.get(item % 10, 0) * (item > 0)
    assert "Scoring: 20%, 8 min to go" in caplog.messages
    assert "Scoring: 51%, 5 min to go" in caplog.messages
