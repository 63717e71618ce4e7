import itertools
import types

import numba

from pmt.ctr import stopwatch


def test_laps_in_which_a_kernel_may_have_compiled_are_left_out(monkeypatch):
    monkeypatch.setattr(
        stopwatch, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__)
    )
    watch = stopwatch.Stopwatch()
    with watch.running():
        watch.lap("step", 1)
        watch.lap("step", 10)
        watch.lap("save")
        numba.njit(lambda: 0)()
        watch.lap("step", 100)
        watch.lap("step", 1000)
        watch.lap("save")
    assert (watch.rows, watch.seconds) == (1010, 3)
