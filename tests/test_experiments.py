"""The study's scripts: their data, their identity, and that their results repeat."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import gmm_jax as gj
from experiments import command
from experiments.generated import separated, three_groups
from experiments.three_clusters import three_clusters
from experiments.who_wins import against_em
from experiments.xu_jordan import identity


def test_the_same_seed_gives_the_same_table(tmp_path):
    def table(seed):
        three_clusters(command.Options(tmp_path, seed, quick=True))
        return pd.read_csv(tmp_path / "three_clusters.csv", index_col=0).drop(columns="seconds")

    first = table(0)
    assert first.equals(table(0)) and not first.equals(table(1))
    # The groups barely touch, so the best fit is just above each group's own Gaussian.
    groups = np.split(three_groups(0), [80, 180])
    spreads = [np.linalg.slogdet(2 * np.pi * np.e * np.cov(g.T, bias=True))[1] for g in groups]
    known = sum(
        len(g) * (np.log(len(g) / 300) - s / 2) for g, s in zip(groups, spreads, strict=True)
    )
    assert known < first.loc["em", "best"] < known + 3


def test_an_em_step_is_the_gradient_times_a_positive_definite_matrix():
    covariances = np.array([[[9.0, 2], [2, 5]], [[4, -1], [-1, 8]], [[6, 0], [0, 6]]])
    params = gj.Params.from_moments([0.2, 0.3, 0.5], [[0.0, 0], [8, 5], [5, 9]], covariances)
    sides = identity(params, three_groups(0))
    np.testing.assert_allclose(sides["step"], sides["product"], atol=1e-10)
    assert np.abs(sides["step"]).min() > 1e-3 and sides["eigenvalue"] > 0


def test_generated_clusters_have_the_separation_and_eccentricity_asked_for():
    groups = separated(120_000, 3, 4, 2.5, 5, seed=0).reshape(-1, 3, 4).swapaxes(0, 1)
    assert pdist(groups.mean(1)).min() == pytest.approx(2.5, abs=0.03)
    for group in groups:
        variances = np.linalg.eigvalsh(np.cov(group.T))
        assert variances.mean() == pytest.approx(1, rel=0.03)
        assert variances[-1] / variances[0] == pytest.approx(25, rel=0.05)


@pytest.mark.parametrize("solvers", [("em", "lbfgs"), ("lbfgs", "em")])
def test_outcomes_are_told_from_the_rivals_side(solvers):
    named = dict(zip(["em", "rival"], solvers, strict=True))
    study = gj.compare(three_groups(0), 3, solvers=named, seeds=8, max_passes=60, held_out=0)
    ours, theirs = study.summary["passes_to_target"]
    expected = {"outcome": "sooner" if theirs < ours else "later", "speedup": ours / theirs}
    assert against_em(study, "rival") == pytest.approx(expected)


@pytest.mark.parametrize("option", [["--data", "absent"], ["--seed", "-1"], ["--out", __file__]])
def test_a_bad_option_is_named_before_any_work(option, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["experiments", *option])
    with pytest.raises(SystemExit):
        command.main("", pytest.fail, data=True)
    assert option[1] in capsys.readouterr().err.splitlines()[-1]
