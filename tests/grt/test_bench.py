import signal

import pytest

import grt
from grt.bench import record, record_tables, replay, replay_runners, replay_tables, service, stability
from grt.bench.plots import plots
from grt.recordings.remote.link import PRESETS, Link


def test_recordings_under_erratic_timing_give_the_same_actions_and_replay():
    result = stability.measure("mnist", 5)  # The fourth is mispredicted, and the fifth in mode mds.
    assert (result.recordings, result.different, result.replays, result.failed_seeds) == (5, 0, 15, [])
    assert result.injected_mispredictions >= 2


def test_the_replay_benchmark_fills_every_table():
    results = replay.measure(["mnist"], 3, None, say=lambda text: None)
    made = list(replay_tables.tables(results))
    assert len(made) == 6 + (replay.SECURE_WORLD not in results.skipped)
    assert all(len(row) == len(table.header) for table in made for row in table.rows)
    assert all("(mnist), and the worst is mnist's" in table.note for table in made[:2])
    timings = results.timings["mnist"]
    assert (len(timings[replay.REPLAY].layers), len(timings[replay.CHAINED].layers)) == (10, 1)
    assert all(0 < run.median <= run.p99 and run.peak_memory_bytes > 1e7 for run in timings.values())
    assert 0 < timings[replay.NATIVE].outside_kernels < timings[replay.NATIVE].median


@pytest.mark.slow
def test_the_replay_benchmark_times_shapes_that_vary():
    name = "minilm, mixed shapes"
    results = replay.measure([], 1, None, say=lambda text: None, workloads=[name])
    if name in results.skipped:
        pytest.skip(results.skipped[name])
    stream = results.streams[name]
    assert stream.error < 1e-4 and 2 <= stream.recordings <= 4 and stream.ratio > 0
    assert next(replay_tables.tables(results)).rows[0][0] == name


def test_a_timed_process_that_dies_is_reported():
    with pytest.raises(grt.Error, match="has died"):
        replay_runners.time_in_subprocess(signal.raise_signal, signal.SIGKILL)


def test_the_service_benchmark_counts_its_devices():
    results = service.measure("mnist", 2, 2, say=lambda text: None)
    assert (results.clients, results.recordings, results.failed) == (2, 4, 0)
    assert results.cpu_seconds_per_recording > 0.01 and results.memory_bytes_per_recording > 1e7
    assert "estimate" in next(service.tables(results)).note


@pytest.mark.slow
def test_the_benchmark_fills_every_table_and_plot(monkeypatch):
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, Link(0.0001, 1e9))
    monkeypatch.setattr(record, "SCALING_JOBS", (3, 6))
    monkeypatch.setattr(record, "_SETTLE_SECONDS", 0)
    results = record.measure(["mnist"], say=lambda text: None)
    made = {table.title: table for table in record_tables.tables(results)}
    assert all(len(row) == len(table.header) for table in made.values() for row in table.rows)
    (row,) = made["Blocking round trips (the paper's Table 1)"].rows
    assert (row[1], row[5]) == ("13 (23)", "5")
    (kinds,) = made["Speculated commits by kind (the paper's Figure 8)"].rows
    assert sum(map(int, kinds[1:6])) == results.runs["mnist"]["wifi"]["mds"]["speculated_commits"]
    assert "0" not in kinds[1:6]
    assert made["Polling offload"].rows[0][1::2] == ["26", "0"]
    assert int(made["Polling offload"].rows[0][2]) >= 26
    assert made["The cost of a misprediction"].rows[0][1:3] == ["5", "1.0"]
    assert [image[:4] for image in plots(results).values()] == [b"\x89PNG"] * 3
