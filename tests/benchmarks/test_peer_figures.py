"""How the benchmark computes speeds, times and ratios from the log of a process."""

import sys

import pytest

from benchmarks.peers import quality, sockeye, speed
from benchmarks.peers.figures import speed_of, spread, training_seconds, verdict
from benchmarks.peers.watching import Run, watch

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


class Script:
    name = setting = "script"

    def __init__(self, code):
        self.code = code

    def command(self, folder):
        return [sys.executable, "-c", self.code], {}

    def parse(self, line, folder):
        return sockeye.parse_line(line)


@needs_proc
def test_a_run_is_timed_and_stopped_when_it_is_done(tmp_path):
    code = """import time
held = b"x" * (100 << 20)
for step in 1, 2, 3:
    time.sleep(0.05)
    print("step", step, "target tokens", 10 * step)
time.sleep(600)"""
    run = watch(Script(code), tmp_path, 1, lambda run: len(run.ends) == 3)
    assert run.tokens == [10, 20, 30]
    assert run.ends[0] >= 0.05 and run.ends[2] >= 0.15
    assert 100 < run.peak_megabytes < 150


@needs_proc
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('no such option')", "no such option"),
        ("print('another format')", "another format"),
        ("print('step 2 target tokens 5')", "step 2 was logged after step 0"),
    ],
)
def test_a_run_that_cannot_be_counted_is_an_error(tmp_path, code, message):
    with pytest.raises(RuntimeError, match=message):
        watch(Script(code), tmp_path, 1, lambda run: False)


def test_speed_leaves_out_the_start_and_the_warm_up():
    run = Run(ends=[*range(7, 17), 16.5, 18], tokens=[1] * 10 + [100, 300])
    figures = speed_of(run)
    assert figures["tokens_per_second"] == 400 / 2
    assert (figures["tokens_per_batch"], figures["first_step_seconds"]) == (200, 7)


def test_time_to_a_score_has_the_start_but_no_validations():
    # A start of 4 s, steps of 1 s, and validations of 30 s after steps 5 and 10.
    ends = [4 + step + 30 * ((step - 1) // 5) for step in range(1, 16)]
    run = Run(ends, [50] * 15, {5: 20.0, 10: 35.5, 15: 36.0})
    assert [training_seconds(run, step) for step in (5, 6, 15)] == [9, 10, 19]
    assert quality.outcome(run, 35)["seconds"] == 14
    assert quality.outcome(run, 40)["seconds"] is None


def test_each_ratio_is_against_the_peer_that_is_best_at_it():
    def toolkit(rate, memory, start):
        return {
            "tokens_per_second": spread([0, rate, 1000]),
            "peak_megabytes": spread([memory]),
            "first_step_seconds": spread([start]),
        }

    toolkits = {
        "runner": toolkit(90, 100, 3),
        "fast": toolkit(30, 400, 6),
        "lean": toolkit(10, 200, 12),
        "fast" + speed.WITH_OUR_ALLOCATOR: toolkit(45, 50, 1),
    }
    expected = {"speed": 3, "speed_with_our_allocator": 2, "memory": 0.5, "first_step": 0.5}
    assert speed.ratios(toolkits) == expected
    assert speed.ratios({"runner": toolkits["runner"]}) == {}


def test_a_verdict_knows_which_way_is_better():
    assert "MISSED" in verdict("speed", 2.4, 2.5)
    assert "met" in verdict("memory", 0.9, 1, higher_is_better=False)
