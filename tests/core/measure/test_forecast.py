"""The time left, on a clock that the tests move."""

import logging
from itertools import count

import pytest
import torch
from torch import nn

from stretchmap import analyze
from stretchmap.cli.display.progress import progress_display
from stretchmap_core.measure import forecast
from stretchmap_core.measure.forecast import Forecast
from stretchmap_core.spec.progress import Progress, time_left


@pytest.fixture
def clock(monkeypatch):
    """Whole passes run at 1e10 flops a second, and the time is `clock[0]`."""
    now = [0.0]
    monkeypatch.setattr(forecast, "monotonic", lambda: now[0])
    monkeypatch.setattr(forecast, "_product_speed", lambda: 1e10 / forecast._EFFICIENCY)
    return now


def expecting(seconds, **options):
    found = Forecast(**options)
    found.expect(seconds * 1e10, torch.device("cpu"))
    return found


def test_the_first_estimate_gives_way_to_the_real_pace(clock):
    assert expecting(100, is_double=True).at(0, 50).seconds_left == 200
    slow = expecting(100)
    assert slow.at(0, 50).seconds_left == 100
    clock[0] = 500
    assert slow.at(25, 50).seconds_left == pytest.approx(500, rel=0.1)
    assert slow.at(50, 50).model_dump() == {"done": 50, "total": 50}


def test_stored_points_are_not_taken_for_speed(clock):
    resumed = expecting(100)
    resumed.skip(60)
    assert resumed.at(60, 100).seconds_left == 40
    clock[0] = 20
    assert resumed.at(80, 100).seconds_left == pytest.approx(20, abs=1)


def test_without_an_estimate_of_the_work_only_the_pace_tells(clock):
    unknown = Forecast()
    assert unknown.at(0, 8).seconds_left is None
    clock[0] = 10
    assert unknown.at(2, 8).seconds_left == 30


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "depth_profile"}, {"kind": "geodesic", "pair_count": 1}],
    ids=lambda options: options.get("kind", "geometry"),
)
def test_analyze_tells_its_hook_before_any_point_is_done(options):
    heard = []
    analyze(nn.Linear(2, 3), torch.eye(2), on_progress=heard.append, **options)
    assert (heard[0].done, heard[0].seconds_left) == (0, 1)
    assert (heard[-1].done, heard[-1].seconds_left) == (heard[-1].total, None)


def test_the_first_points_of_a_large_model_cost_its_weights_and_its_checks(monkeypatch):
    heard, layer = [], nn.Linear(300, 300)
    monkeypatch.setattr(Forecast, "expect", lambda _, flops, device: heard.append(flops))
    for points in (1, 2):
        analyze(layer, torch.ones(points, 300), method="top_k", top_k=1, probes=0, tolerance=0.1)
    # The second point shares each reading of the weights with the first.
    assert heard[0] < heard[1] < 1.2 * heard[0]


def test_analyze_logs_a_long_wait_and_no_short_one(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "stretchmap.analyze")
    analyze(nn.Linear(2, 3), torch.eye(2))
    assert caplog.messages == []
    monkeypatch.setattr(forecast, "monotonic", count().__next__)
    monkeypatch.setitem(forecast._USUAL_FLOPS_PER_SECOND, "cpu", 1e-3)
    monkeypatch.setattr(forecast, "_product_speed", lambda: 1e-3)
    analyze(nn.Linear(2, 3), torch.eye(2))
    assert caplog.messages[0].startswith("0 of 2 points done, about ")


def test_a_log_hears_at_once_how_long_it_will_take_and_then_only_at_each_tenth(capsys):
    with progress_display() as display:
        for done, seconds in ((0, None), (0, 600), (1, 590), (10, 50), (95, 3)):
            display.advance(Progress(done=done, total=100, seconds_left=seconds))
    assert capsys.readouterr().err.splitlines() == [
        "0 of 100 points done",
        "0 of 100 points done, about 10 min left",
        "10 of 100 points done, about 50 s left",
        "95 of 100 points done",
    ]
    assert time_left(Progress(done=0, total=1, seconds_left=7200)) == "about 2 h left"
