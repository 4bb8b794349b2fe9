"""The default fit: the right optimum, on awkward data, with an honest ending."""

import numpy as np
import pandas as pd
import pytest
from reference import (
    FAITHFUL,
    IRIS,
    assert_same_mixture,
    further,
    groups,
    log_density,
    moments_of,
    posterior,
)
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import gmm_jax as gj
from gmm_jax.engine import driver

RNG = np.random.default_rng(7)
X, LABELS = groups(RNG, [[0, 0], [9, 2], [3, 10]], [150, 120, 90])


def test_old_faithful_reaches_the_published_optimum():
    fit = gj.fit(gj.dataset("faithful"), 2)
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=1e-3)
    assert (fit.status, fit.rows, fit.columns) == ("converged", 272, ("eruptions", "waiting"))


def test_one_component_is_the_closed_form():
    assert_same_mixture(gj.fit(FAITHFUL, 1).params, moments_of(FAITHFUL, np.zeros(272)), 1e-10)


def test_iris_gets_the_sound_optimum_in_one_order_from_any_seed():
    # A sliver on six rows has a higher likelihood, and must lose.
    fits = [gj.fit(IRIS, 3, seed=seed) for seed in range(10)]
    for fit in fits:
        assert fit.log_likelihood == pytest.approx(-180.1855, abs=1e-3)
        assert_same_mixture(fit.params, fits[0].params, 1e-3)


def thin_parallel():
    x, labels = groups(RNG, [[0, 0], [0, 7], [0, 14]], 150)
    return (x * [50, 1]) @ np.array([[0.8, 0.6], [-0.6, 0.8]]), labels


AWKWARD = {
    "huge offset": (X + 3e9, LABELS),
    "float32 offset": ((X + 2e5).astype("f4"), LABELS),
    "mixed units": (X * [1e-9, 1e7], LABELS),
    "integers": (np.rint(X * 9 + 60).astype("u1"), LABELS),
    "repeats": (X.repeat(2, 0), LABELS.repeat(2)),
    "far apart": groups(RNG, [[0, 0], [1e7, 1e7], [0, 2e7]], 100),
    "far along a diagonal": groups(RNG, [[0, 0], [1e7, 1e7], [2e7, 2e7]], 100),
    "tiny beside wide": groups(RNG, [[0, 0], [9, 0], [0, 9]], [200, 200, 30], [1, 1, 1e-3]),
    "thin and parallel": thin_parallel(),
}


def assert_as_good_as_the_labels(fit, x, labels):
    reached = log_density(fit.params, x).sum()
    assert fit.status == "converged"
    assert reached > log_density(moments_of(x, labels), x).sum() - 0.01
    assert fit.log_likelihood == pytest.approx(reached, abs=1e-6 * len(x))


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_reaches_the_optimum_of_its_labels(name):
    assert_as_good_as_the_labels(gj.fit(AWKWARD[name][0], 3), *AWKWARD[name])


@pytest.mark.parametrize(("dtype", "distance"), [("f4", 1e4), *further(("f8", 1e7))])
def test_the_fast_kernel_hands_over_where_it_is_inexact(dtype, distance):
    x, labels = groups(np.random.default_rng(0), distance * np.eye(3, 13, -1), 1300)
    assert_as_good_as_the_labels(gj.fit(x.astype(dtype), 3), x.astype(dtype), labels)


@pytest.mark.parametrize("seed", [0, *further(1, 2, 3)])
def test_clusters_apart_only_along_a_thin_direction_of_many_are_found(seed):
    rng = np.random.default_rng(seed)
    x, labels = groups(rng, [np.zeros(40), 10 * np.eye(40)[-1]], [2200, 1800])
    x = (x * np.geomspace(1, 0.02, 40)) @ np.linalg.qr(rng.normal(size=(40, 40)))[0]
    assert_as_good_as_the_labels(gj.fit(x, 2), x, labels)


def test_a_step_that_lands_on_the_optimum_ends_the_run():
    x, labels = groups(np.random.default_rng(0), [[0, 0], [40, 0], [80, 40]], 100)
    fit = gj.fit(x, 3, solver="em", init="kmeans++")
    assert (fit.status, fit.passes) == ("converged", 1)
    assert_same_mixture(fit.params, moments_of(x, labels), 1e-9)


def test_an_explicit_float32_is_centred_first():
    fit = gj.fit(X + 1e9, 3, dtype="float32")
    assert fit.status == "converged"
    assert fit.log_likelihood == pytest.approx(gj.fit(X, 3).log_likelihood, abs=0.01)


def test_the_search_finds_every_one_of_many_unequal_clusters():
    rng = np.random.default_rng(1)
    x, labels = groups(rng, 7 * np.array(list(np.ndindex(5, 4))), rng.integers(30, 350, 20))
    for seed in range(4):
        assert_as_good_as_the_labels(gj.fit(x, 20, seed=seed), x, labels)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_constant_and_collinear_columns_are_set_aside_and_restored(dtype):
    x = np.c_[X[:, 0], np.full(len(X), 0.1), X[:, 1], X @ [2, -1] + 5, X[:, 0]].astype(dtype)
    fit, plain = gj.fit(x, 3), gj.fit(X, 3)
    assert fit.status == "converged"
    assert len(fit.notes) == 3
    assert_same_mixture(gj.marginal(fit.params, [0, 2]), plain.params, 1e-4)
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, x).sum(), abs=1e-2)
    assert adjusted_rand_score(fit.predict(x), LABELS) == 1


def test_a_column_that_is_constant_only_in_the_sample_is_kept():
    x = np.c_[np.random.default_rng(0).normal(size=(9000, 1)), np.zeros(9000)]
    x[4321, 1] = 50
    start = gj.Params.from_moments([1], [[0, 0]], [np.eye(2)])
    assert_same_mixture(gj.fit(x, 1, init=start).params, moments_of(x, np.zeros(9000)), 1e-8)


@pytest.mark.filterwarnings("ignore:Best performing initialization did not converge")
def test_converged_leaves_nothing_for_a_thousand_em_steps():
    x = groups(np.random.default_rng(0), [[0, 0], [1.3, 0], [0, 1.3]], 300)[0]
    fit = gj.fit(x, 3)
    more = GaussianMixture(
        3, tol=1e-300, max_iter=1000, reg_covar=0, weights_init=fit.params.weights,
        means_init=fit.params.means, precisions_init=np.linalg.inv(fit.params.covariances),
    )  # fmt: skip
    assert fit.status == "converged"
    assert more.fit(x).score(x) - fit.log_likelihood / len(x) < 1e-6


def test_a_collapse_on_a_coarse_column_names_it():
    year = 2020.0 + LABELS
    fit = gj.fit(pd.DataFrame({"size": X[:, 0], "year": year}), 3, init="kmeans++")
    assert (fit.status, fit.sound) == ("degenerate", False)
    assert '--drop "year"' in fit.notes[-1]


def test_a_coarse_column_is_named_even_when_nothing_collapses():
    frame = pd.DataFrame({"size": X[:, 0], "year": np.arange(360) % 3})
    fit = gj.fit(frame, 1)
    assert fit.status == "converged"
    assert '"year" has only 3 distinct values' in fit.notes[-1]


def test_a_column_that_counts_the_rows_is_named():
    x = np.c_[FAITHFUL[:, 0], 1001 + np.arange(272)]
    assert '"x2" counts the rows' in gj.fit(x, 2).notes[0]
    assert "counts the rows" not in repr(gj.fit(x[np.argsort(x[:, 0])], 2))


def test_too_few_rows_for_the_columns_is_degenerate_and_still_usable():
    x = np.random.default_rng(0).normal(size=(7, 4))
    fit = gj.fit(x, 3)
    assert fit.status == "degenerate"
    assert "too few" in fit.notes[-1]
    np.testing.assert_allclose(fit.predict_proba(x).sum(1), 1)


@pytest.mark.parametrize("third", [[0.0, 0.0], [1e3, 1e3]], ids=["duplicate", "empty"])
def test_an_idle_component_is_put_to_use(third):
    start = gj.Params.from_moments([1, 1, 1], [[0, 0], [6, 6], third], [1.0, 9.0, 1.0])
    fit = gj.fit(X, 3, solver="em", init=start)
    assert_as_good_as_the_labels(fit, X, LABELS)
    assert "empty or a duplicate" in fit.notes[-1]


@pytest.mark.parametrize("rounds", [1, 2])
def test_ctrl_c_returns_the_best_point_so_far(monkeypatch, rounds):
    real, calls = driver._Driver._round, []

    def interrupted(self, live):
        real(self, live)
        calls.append(None)
        if len(calls) == rounds:
            raise KeyboardInterrupt

    monkeypatch.setattr(driver._Driver, "_round", interrupted)
    for options in {}, {"init": "random-rows", "solver": "em", "tol": 0}:
        calls.clear()
        fit = gj.fit(FAITHFUL, 3, **options)
        assert fit.status == "interrupted"
        assert fit.log_likelihood == pytest.approx(log_density(fit.params, FAITHFUL).sum())


def test_predictions_match_scipy_across_blocks_and_far_away():
    fit, x = gj.fit(X, 3), 6 * np.random.default_rng(0).normal(size=(70_001, 2))
    np.testing.assert_allclose(fit.score_samples(x), log_density(fit.params, x), rtol=1e-10)
    np.testing.assert_allclose(fit.predict_proba(x), posterior(fit.params, x), atol=1e-10)
    np.testing.assert_array_equal(fit.predict(x), posterior(fit.params, x).argmax(1))
    np.testing.assert_allclose(fit.predict_proba([[1e8, 0], [-1e300, 1e300]]).sum(1), 1)


def test_predict_matches_columns_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    fit = gj.fit(frame, 3)
    np.testing.assert_array_equal(fit.predict(frame.assign(c=1.5)[["c", "b", "a"]]), fit.predict(X))
    with pytest.raises(ValueError, match='"a"'):
        fit.predict(frame.rename(columns={"a": "z"}))


@pytest.mark.parametrize(
    ("x", "k", "options", "cause"),
    [
        (np.r_[X, [[1, np.inf]]], 2, {}, 'row 361, column "x2" is infinite'),
        (X[:0], 2, {}, "no rows"),
        (np.ones((9, 2)), 1, {}, "distinct"),
        (X[:2].repeat(9, 0), 3, {}, "3 distinct rows"),
        (np.c_[X, np.full(360, np.nan)], 2, {}, '"x3" has no values'),
        (X * 1e200, 2, {}, "range of float64"),
        (X, 0, {}, "k must be a whole number"),
        (X, 2.5, {}, "k must be a whole number"),
        (X, 10**6, {}, "limit of 16,384"),
        (np.eye(4, 16_000), 4_000, {}, r"would need about [\d,.]+ GB"),
        (X, 2, {"family": "round"}, "unknown family"),
        (X, 2, {"init": "best"}, "init must be"),
        (X, 2, {"init": moments_of(X, LABELS)}, r"shape \(3, 2\)"),
        (X, 2, {"seeds": 4}, "needs init"),
        (X, 2, {"prior": True}, "prior must be"),
        (X, 2, {"tol": -1}, "tol must be"),
        (X, 2, {"dtype": "float16"}, "dtype must be"),
        (X, 2, {"weights": -np.ones(360)}, "row 1 has -1"),
        (X, 2, {"weights": np.ones(3)}, "360 rows"),
        (X, 2, {"labels": LABELS}, "3 components"),
        (X, 2, {"fixed": "means"}, "needs init"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, k, options, cause):
    with pytest.raises(ValueError, match=cause):
        gj.fit(x, k, **options)


def test_outliers_get_components_of_their_own_and_a_repair_never_loses_them():
    rng = np.random.default_rng(0)
    x, labels = groups(rng, [[0, 0], [8, 0], [0, 8]], 4000)
    x[:3], labels[:3] = [[900, 0], [0, -700], [-600, 800]], [3, 4, 5]
    means = np.array([x[labels == j].mean(0) for j in range(6)])
    truth = gj.Params.from_moments(np.bincount(labels), means, np.eye(2)[None])
    least = log_density(truth, x).sum()
    assert gj.fit(x, 6, family="tied").log_likelihood >= least

    at = [0, 0, 1, 2, 3, 4, 5]
    shares = truth.weights[at] * [0.5, 0.5, 1, 1, 1, 1, 1]
    twinned = gj.Params.from_moments(shares, means[at], np.eye(2)[None])
    assert (
        gj.fit(x, 7, family="tied", init=twinned, solver="em", max_passes=50).log_likelihood
        >= least
    )


@pytest.mark.parametrize("stored", ["float32", "float64"])
def test_float32_passes_lose_nothing_to_a_large_mean(stored):
    x = (FAITHFUL + 1e5).astype(stored)
    best = gj.fit(x.astype(float), 2).log_likelihood
    for fit in gj.fit(x, 2, dtype="float32"), gj.fit_groups(x, 2, [0] * 272, dtype="float32")[0]:
        assert fit.log_likelihood == pytest.approx(best, abs=2e-3)
        assert log_density(fit.params, x.astype(float)).sum() == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize("value", [-9999, 160])
def test_a_value_that_stretches_a_component_is_named(value):
    x = FAITHFUL.copy()
    x[7, 1] = value
    note = f'"x2" has a few values far from the rest, such as {value}'
    assert any(note in n for n in gj.fit(x, 2).notes)


@pytest.mark.parametrize(
    ("gaps", "aside"), [(np.s_[0, 2], 2), (np.s_[0, ::2], 2), (np.s_[FAITHFUL[:, 0] > 3, 1], 1)]
)
def test_of_a_total_and_its_parts_the_gappiest_is_set_aside(gaps, aside):
    x = np.c_[FAITHFUL, FAITHFUL.sum(1)]
    x[gaps] = np.nan
    fit, without = gj.fit(x, 2), gj.fit(np.delete(x, aside, 1), 2)
    assert fit.status == "converged" and f'"x{aside + 1}" follows from other' in fit.notes[1]
    np.testing.assert_allclose(np.delete(fit.params.means, aside, 1), without.params.means, 1e-5)
    np.testing.assert_allclose(fit.params.means @ [1, 1, -1], 0, atol=1e-9)
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, x).sum(), abs=0.01)
    assert fit.log_likelihood == pytest.approx(fit.score_samples(x).sum(), abs=0.01)


def test_a_total_that_alone_speaks_for_some_gaps_is_refused():
    x = np.c_[FAITHFUL, FAITHFUL.sum(1), np.random.default_rng(0).normal(size=272)]
    x[0, 0] = x[1, 2] = x[5:, 3] = np.nan
    with pytest.raises(ValueError, match=r'"x3" follows from "x1", "x2", which .* --drop "x3"'):
        gj.select(x)


def test_a_total_that_fails_where_another_column_has_a_gap_is_kept():
    x = np.c_[FAITHFUL, FAITHFUL.sum(1), np.random.default_rng(0).normal(size=272)]
    x[:30, 2:] += np.c_[np.random.default_rng(1).normal(size=30), np.full(30, np.nan)]
    assert gj.fit(x, 1).parameters == 4 + 10


@pytest.mark.parametrize(("span", "gaps"), [(1e5, 0), (3e7, 0), (3e6, 50)])
def test_durations_are_found_between_far_wider_times(span, gaps):
    rng = np.random.default_rng(0)
    starts, long = rng.uniform(0, span, 600).round(3), np.arange(600) % 2
    durations = 2 + 8 * long + 0.3 * rng.normal(size=600)
    durations[:gaps] = np.nan
    x = 1.7e9 + np.c_[starts, starts + durations]
    fit, plain = gj.fit(x, 2), gj.fit(np.c_[starts, durations], 2)
    assert fit.status == "converged"
    assert fit.log_likelihood == pytest.approx(plain.log_likelihood, abs=0.01)
    assert fit.score_samples(x).sum() == pytest.approx(plain.log_likelihood, abs=0.01)
    assert gj.fit(x, init=fit.params, max_passes=0).bic == pytest.approx(fit.bic, abs=0.01)


def test_a_small_part_that_comes_last_is_set_aside():
    fee = np.random.default_rng(0).random(272) / 100
    fit = gj.fit(np.c_[FAITHFUL, FAITHFUL[:, 1] + fee, fee], 1)
    assert fit.notes == ('Column "x4" follows from other columns, so it does not guide the fit.',)


def test_a_total_with_one_wrong_cell_is_named_as_the_cause():
    x = np.c_[FAITHFUL, FAITHFUL.sum(1)]
    x[7, 2] += 0.01
    note = gj.select(x, [2], families=["diag", "full"]).best.notes[-1]
    assert "1 of 2 families were ruled out" in note and '" follows from "' in note


@pytest.mark.parametrize("saved", ["%.8g", "%.7f"])
def test_a_total_saved_with_fewer_digits_is_still_set_aside(saved):
    parts = np.random.default_rng(0).lognormal(3, 0.5, (272, 2))
    x = np.char.mod(saved, np.c_[parts, parts.sum(1)]).astype(float)
    assert '"x3" follows from other columns' in gj.fit(x, 1).notes[0]


def test_the_rounding_of_a_float32_total_is_not_taken_for_a_signal():
    x = (np.random.default_rng(0).normal(size=(272, 2)) * 1000).round(2).astype("f4")
    x = np.c_[x, x.sum(1)].astype(float).round(6)
    assert '"x3" follows from other columns' in gj.fit(x, 1).notes[0]
