"""The judge's verdicts on ranks that fall silent or stand still."""

import itertools
import json
import multiprocessing
import threading
import time
from contextlib import suppress
from unittest import mock

import pytest

from fn_parallel.launch import lines, pulse

WAITING, OWN = pulse.Place(7, "mesh.py:1", True), pulse.Place(7, "mine.py:3", False)


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    monkeypatch.setattr(lines, "TICK", 0.005)


def verdict(*ranks):
    """Each rank is a function from the number of a beat to its place. It succeeds after 200."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in ranks), strict=True)

    def beat():
        for i in range(201):
            time.sleep(0.005)
            for line, place in zip(theirs, ranks, strict=True):
                with suppress(OSError):
                    words = {"place": place(i)} if place and i < 200 else {"status": 0}
                    line.send_bytes(json.dumps(words).encode()) if place else None

    threading.Thread(target=beat, daemon=True).start()
    found = lines._verdict(ours, str, timeout=0.5)
    for line in ours:
        line.close()
    return found


def test_a_rank_that_stands_in_its_own_code_is_named():
    status, said = verdict(lambda _: WAITING, lambda _: OWN)
    assert status == 1 and said.startswith("rank 1 has stood at mine.py:3 for 0.5 s")


@pytest.mark.parametrize("other", [lambda _: None, lambda i: OWN._replace(moves=i)])
def test_ranks_may_wait_for_one_that_moves_or_is_not_in_a_step(other):
    assert verdict(lambda _: WAITING, other) == (0, "")


def test_a_rank_ends_and_says_so_when_the_judge_is_silent(capsys):
    ours, _theirs = multiprocessing.Pipe()
    with mock.patch("os._exit") as ending, mock.patch("os.register_at_fork"):
        lines.Line(ours, 0.1, speaks=True).listener.join(60)
    assert ending.call_args.args == (1,) and "rank 0 has been silent" in capsys.readouterr().err


def test_the_time_in_which_all_were_stopped_does_not_count():
    with mock.patch.object(lines, "time", mock.Mock(monotonic=iter([0, 3600]).__next__)):
        (clock := lines.Clock(600)).is_time_to_beat()
    assert clock.now < 1


def test_a_place_changes_only_in_a_rank_that_is_watched_and_at_work():
    clocks = mock.Mock(monotonic=itertools.count().__next__, process_time=lambda: 0)
    lines_of_code = (pulse.Place(pulse._moves, str(i), False) for i in itertools.count())
    places = pulse.places()
    assert next(pulse.places()) is None
    with pulse.watched():
        assert next(pulse.places()).line.startswith(pulse.__file__)
        with mock.patch.multiple(pulse, time=clocks, _here=lines_of_code.__next__):
            assert [next(places).line for _ in range(2)] == ["0", "0"]
            pulse.moved()
            assert [next(places).line for _ in range(2)] == ["1", "1"]
            clocks.process_time = itertools.count(1).__next__
            assert next(places).line == "2"
