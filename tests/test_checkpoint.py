"""A checkpoint resumes its own job exactly, and refuses any other."""

import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
from reference import groups

import gmm_jax as gj
from gmm_jax.engine import checkpoint, schedule
from gmm_jax.engine.checkpoint import digest
from gmm_jax.engine.progress import Progress

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "rows.npy"
    np.save(path, groups(np.random.default_rng(0), [[0, 0], [3, 1], [1, 4]], 13_000)[0])
    return path


@pytest.fixture
def passes(monkeypatch):
    """The passes made so far, as each block of steps begins."""
    seen = []
    monkeypatch.setattr(Progress, "update", lambda _, finished, runs, passes: seen.append(passes))
    return seen


def test_a_killed_run_resumes_to_the_result_of_an_unbroken_one(path, tmp_path, passes):
    options = {"solver": "adam", "init": "random-rows", "max_passes": 1500, "tol": 0}
    script = f"""
import sys, gmm_jax as gj
from gmm_jax.engine import checkpoint
checkpoint.SAVE_SECONDS = 0
gj.fit(sys.argv[1], 3, checkpoint=sys.argv[2], **{options})
"""
    process = subprocess.Popen([sys.executable, "-c", script, path, tmp_path])
    saved = tmp_path / "stage-1.gmm"
    while not saved.exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    partial = saved.read_bytes()

    for x, changed, cause in [
        (np.load(path)[1:], {}, "other data"),
        (path, {"seed": 1}, "other settings"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gj.fit(x, 3, checkpoint=tmp_path, **options | changed)
    assert saved.read_bytes() == partial

    unbroken, passes[:] = gj.fit(path, 3, **options), []
    resumed = gj.fit(path, 3, checkpoint=tmp_path, **options)
    assert passes[0] > 0
    assert saved.read_bytes() != partial
    np.testing.assert_array_equal(resumed.trace.objective, unbroken.trace.objective)
    np.testing.assert_array_equal(resumed.params.scales, unbroken.params.scales)


def test_a_run_resumes_where_its_batches_are_narrower(tmp_path, monkeypatch, on_the_cpu):
    def stop_after_a_block(_, finished, runs, passes):
        if passes:
            raise KeyboardInterrupt

    x = groups(np.random.default_rng(0), [[0, 0], [3, 1], [1, 4]], 100)[0]
    options = {"solver": "em", "init": "random-rows", "seeds": 8, "max_passes": 300, "tol": 0}
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(schedule, "can_be_compact", lambda: False)
        elsewhere.setattr(checkpoint, "SAVE_SECONDS", 0)
        elsewhere.setattr(Progress, "update", stop_after_a_block)
        assert gj.fit(x, 3, checkpoint=tmp_path, **options).status == "interrupted"
    resumed = gj.fit(x, 3, checkpoint=tmp_path, **options)
    assert resumed.log_likelihood == pytest.approx(gj.fit(x, 3, **options).log_likelihood, rel=1e-9)


def test_a_checkpoint_knows_an_optax_optimiser_by_its_settings(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"init": "random-rows", "max_passes": 2, "checkpoint": "~/saved"}
    first, again = (gj.fit(path, 3, solver=optax.sgd(0.1), **options) for _ in range(2))
    first.save("~/model.gmm")
    assert gj.load("~/model.gmm").log_likelihood == again.log_likelihood
    with pytest.raises(ValueError, match="other settings"):
        gj.fit(path, 3, solver=optax.sgd(0.2), **options)

    makers = [partial(optax.sgd, momentum=m) for m in (0.1, 0.9)]
    makers += [lambda rate: optax.adam(rate), lambda rate: optax.lion(rate)]
    assert len({digest(gj.solvers.Optax(maker)) for maker in makers}) == 4


def test_a_checkpoint_tells_edits_to_a_users_solver_or_its_globals_apart():
    def made(factor, rate):
        space = {"__name__": "script"}
        exec(f"cfg = [{rate}]\nclass Own:\n def step(self): return {factor} * cfg[0]", space)
        return digest(space["Own"]())

    assert len({made(1, 1), made(1, 1), made(2, 1), made(1, 2)}) == 3


def test_a_finished_job_takes_no_more_steps(path, tmp_path, passes):
    options = {"init": "random-rows", "checkpoint": tmp_path}
    first = gj.fit(path, 3, **options)
    assert passes
    passes.clear()
    assert gj.fit(path, 3, **options).log_likelihood == first.log_likelihood
    assert not passes


def test_a_job_that_was_refused_leaves_the_folder_free(path, tmp_path):
    options = {"init": "random-rows", "family": "diag", "checkpoint": tmp_path}
    with pytest.raises(ValueError, match="full family"):
        gj.fit(path, 3, solver="riemannian", **options)
    assert gj.fit(path, 3, **options).status == "converged"
    with pytest.raises(ValueError, match="path of a folder"):
        gj.fit(path, 3, checkpoint=True)


def test_runs_that_were_out_of_passes_go_on_with_more(path, tmp_path, passes):
    options = {"solver": "adam", "init": "random-rows", "tol": 0}
    unbroken = gj.fit(path, 3, max_passes=50, **options)
    gj.fit(path, 3, max_passes=20, checkpoint=tmp_path, **options)
    passes.clear()
    longer = gj.fit(path, 3, max_passes=50, checkpoint=tmp_path, **options)
    assert passes[0] > 20
    np.testing.assert_array_equal(longer.trace[:2], unbroken.trace[:2])
    with pytest.raises(ValueError, match="max_passes of 50"):
        gj.fit(path, 3, max_passes=20, checkpoint=tmp_path, **options)


@pytest.mark.parametrize("shift", [0, 1e-15, 1e-7])
def test_a_stored_checkpoint_goes_on_unless_its_starts_differ_beyond_rounding(
    shift, tmp_path, passes, monkeypatch
):
    def moved(self, tasks, stage=checkpoint.Checkpoint.stage):
        start = replace(tasks.model.start, means=tasks.model.start.means + shift)
        return stage(self, replace(tasks, model=replace(tasks.model, start=start)))

    fit = partial(gj.fit, gj.dataset("faithful"), 3, solver="em", init="kmeans++", tol=0)
    shutil.copytree(Path(__file__).parent / "formats/checkpoint-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(checkpoint.Checkpoint, "stage", moved)
    if shift > 1e-10:
        with pytest.raises(ValueError, match="other starts"):
            fit(max_passes=10, checkpoint=tmp_path)
        return
    longer = fit(max_passes=30, checkpoint=tmp_path)
    assert passes[0] > 10
    np.testing.assert_allclose(longer.trace.objective, fit(max_passes=30).trace.objective)
