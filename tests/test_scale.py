"""The same answer from memory, disk, several devices and several processes."""

import inspect
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import assert_same_mixture, further, groups, log_density, moments_of, thirds

import gmm_jax as gj
from gmm_jax.data import blocks, limits, sampling, sources
from gmm_jax.data.checks import load
from gmm_jax.data.reading import spool
from gmm_jax.engine import schedule
from gmm_jax.fitting.problem import Problem

ROWS = 40_003


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """More rows than the sample takes, sorted by cluster, with a count that divides by nothing."""
    x, labels = groups(np.random.default_rng(0), [[0, 0], [3, 1], [1, 4]], [20_000, 15_000, 5_003])
    path = tmp_path_factory.mktemp("scale") / "rows.npy"
    np.save(path, x[np.argsort(labels)])
    return path


def steps(x, solver):
    options = {"init": "random-rows", "max_passes": 20, "tol": 0}
    return gj.fit(x, 3, solver=solver, **options).trace.objective.tolist()


@pytest.fixture(scope="module", params=["qn2", *further("em", "adam", "lbfgs")])
def solver(request):
    return request.param


@pytest.fixture(scope="module")
def expected(path, solver):
    return steps(np.load(path), solver)


def assert_agree(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def python(script, *args, **env):
    head = f"import json, sys, gmm_jax as gj\n{inspect.getsource(steps)}"
    command = [sys.executable, "-c", head + script, *map(str, args)]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_DEVICE": "cpu"} | env
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def result(process):
    out, errors = process.communicate(timeout=250)
    assert process.returncode == 0, errors
    return json.loads(out.splitlines()[-1])


@pytest.fixture
def streaming(monkeypatch):
    monkeypatch.setattr(sources, "STREAM_BYTES", 0)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**18)


def test_streamed_steps_equal_those_in_memory(path, solver, expected, streaming):
    assert_agree(steps(path, solver), expected)
    with pytest.raises(ValueError, match="in one process's memory"):
        gj.fit(path, 3, solver="stepwise", init="kmeans++")


def test_parquet_and_batches_give_the_same_steps(
    path, solver, expected, tmp_path, streaming, monkeypatch
):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    x = np.load(path)
    pd.DataFrame(x, columns=["a", "b"]).to_parquet(tmp_path / "rows.parquet")
    assert_agree(steps(tmp_path / "rows.parquet", solver), expected)
    assert_agree(steps(lambda: iter(np.array_split(x, 7)), solver), expected)


def test_the_default_fit_streams_a_sorted_file_with_gaps_and_weights(path, streaming, tmp_path):
    x, weights = np.load(path), 1.0 + np.arange(ROWS) % 2
    x[::1000, 0] = np.nan
    np.save(tmp_path / "gaps.npy", x)
    fit = gj.fit(tmp_path / "gaps.npy", 3, weights=weights)
    assert fit.status == "converged"
    assert fit.log_likelihood == pytest.approx(weights @ log_density(fit.params, x), rel=1e-10)
    np.testing.assert_allclose(fit.params.means, [[0, 0], [1, 4], [3, 1]], atol=0.1)


def test_rows_sharded_over_three_devices_give_the_same_steps(path, solver, expected):
    script = """
from gmm_jax.data.checks import load
from gmm_jax.fitting.problem import Problem
from gmm_jax.engine.runtime import precision
with precision():
    assert len(Problem.of(load(sys.argv[1]), 3).ground.source.block(0)[0].x.devices()) == 3
print(json.dumps(steps(*sys.argv[1:])))
"""
    assert_agree(result(python(script, path, solver, JAX_NUM_CPU_DEVICES="3")), expected)


def two_processes(script, path, solver):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    join = f"gj.join('127.0.0.1:{port}', 2, int(sys.argv[2]))\n"
    return [python(join + script, path, index, solver) for index in range(2)]


def test_two_processes_give_the_same_steps_and_one_dying_ends_the_other(path, solver, expected):
    script = """
try:
    gj.fit([[0.0], [1.0], [2.0 + int(sys.argv[2])]], 1)
    sys.exit("different tables were accepted")
except ValueError as error:
    assert "hold different data" in str(error)
print("\\n" + json.dumps(steps(sys.argv[1], sys.argv[3])), flush=True)
gj.fit(sys.argv[1], 3, solver=sys.argv[3], init="random-rows", max_passes=10**7, tol=0)
"""
    first, second = two_processes(script, path, solver)
    try:
        for process in first, second:
            assert_agree(
                json.loads(next(line for line in process.stdout if line[:2] == "[-")), expected
            )
        second.kill()
        errors = first.communicate(timeout=120)[1]
        assert first.returncode != 0
        assert "another process of this job has stopped" in errors
    finally:
        for process in first, second:
            process.kill()
            process.communicate()


def test_the_memory_cap_of_a_parent_control_group_is_heeded(monkeypatch):
    files = {
        "/proc/self/cgroup": "0::/job/step\n",
        "/sys/fs/cgroup/job/step/memory.max": "max\n",
        "/sys/fs/cgroup/job/memory.max": "1000000\n",
    }
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(path.as_posix(), "max"))
    with pytest.raises(ValueError, match=r"0\.0 GB is free"):
        limits.need_memory(2**27, "the result", "")


def test_a_few_labels_among_many_rows_name_the_components():
    x, truth = groups(np.random.default_rng(0), [[0, 0], [8, 0], [0, 8]], 100_000)
    labels, known = np.full(len(x), -1), [np.argmax(truth == k) for k in range(3)]
    for order in [2, 0, 1], [1, 2, 0]:
        labels[known] = order
        assert gj.fit(x, 3, labels=labels).predict(x[known]).tolist() == order


def test_a_column_with_few_cells_among_many_rows_is_fitted_to_them():
    x, truth = groups(np.random.default_rng(0), [[0, 0], [9, 6]], 100_000)
    x[:-16, 1] = np.nan
    fit = gj.fit(x, 2, family="diag")
    cells = [x[-16:, 1][truth[-16:] == k] for k in range(2)]
    assert fit.params.means[:, 1] == pytest.approx([c.mean() for c in cells], abs=0.2)
    assert fit.params.scales[:, 1] == pytest.approx([c.std() for c in cells], abs=0.2)
    assert not any("distinct" in note for note in fit.notes)


@pytest.mark.parametrize("unit", [1e-9, 1])
def test_a_column_that_is_level_but_for_a_few_cells_has_their_variance(unit):
    x = np.c_[np.random.default_rng(0).normal(size=200_000), np.zeros(200_000)]
    x[-5:, 1] = unit * np.arange(1, 6)
    fit = gj.fit(x, 1)
    assert fit.status == "converged"
    assert fit.params.covariances[0, 1, 1] / x[:, 1].var() == pytest.approx(1)


def test_a_pass_split_between_threads_takes_the_same_steps(monkeypatch, on_the_cpu):
    x = groups(np.random.default_rng(0), 2 * np.eye(3), 1111)[0]
    options = {"solver": "em", "init": thirds(x), "max_passes": 4, "tol": 0}
    whole = gj.fit(x, 3, **options)
    monkeypatch.setattr(schedule, "LONGEST_CALL", 1e-5)
    assert Problem.of(load(x), 3).schedule(1).split
    assert_same_mixture(gj.fit(x, 3, **options).params, whole.params, 1e-11)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_gross_outliers_among_many_rows_get_their_own_component(seed):
    rng = np.random.default_rng(seed)
    x, truth = groups(rng, [[0, 0], [8, 0], [0, 8], [-9999, 0]], [100_000] * 3 + [8])
    best = log_density(moments_of(x, truth), x).sum()
    assert gj.fit(x, 4).log_likelihood > best - 1


def test_scarce_rows_weigh_what_they_stand_for_though_their_kinds_overlap():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=200_000), np.full((200_000, 10), np.nan)]
    x[:300, 1:] = np.where(rng.random((300, 10)) < 0.9, rng.normal(size=(300, 10)), np.nan)
    sample = sampling.draw(load(x), 2**14)
    assert sample.weights[~np.isnan(sample.x[:, 1:]).all(1)].sum() == pytest.approx(300)
    assert sample.weights.sum() == pytest.approx(len(x), rel=1e-3)


def test_a_sample_counts_each_row_once_and_empty_rows_for_nothing():
    x = np.random.default_rng(0).standard_t(2, (2**17, 2))
    x[np.arange(len(x)) % 10 > 0] = np.nan
    sample = sampling.draw(load(x), 2**15)
    assert sample.weights.sum() == pytest.approx(len(x) / 10, rel=0.05)
    assert set(sample.copies) == {1}
    index, _ = sampling.chosen_rows(load(x, weights=1.0 * (np.arange(len(x)) % 400 == 0)), 2**15)
    assert index.tolist() == list(range(0, len(x), 400))
