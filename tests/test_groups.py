import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import multivariate_normal, norm

import gmm_jax as gj
from gmm_jax.engine.progress import Progress

FAITHFUL = pd.read_csv(gj.dataset("faithful")).to_numpy()
OPTIMUM = -1130.264


def blobs(rng, rows):
    """Two groups so far apart that the optimum is each one's own moments."""
    return [rng.normal(0, 1, (rows, 2)), rng.normal(30, 2, (rows + 5, 2))]


def test_shuffled_groups_of_any_size_and_units_get_their_closed_form():
    rng = np.random.default_rng(0)
    units = {"a": (8, 1, 0), "b": (20, 1e-6, 0), "c": (70, 1, 1e8), "d": (300, 1e9, -1e9)}
    parts = {
        name: [part * scale + shift for part in blobs(rng, rows)]
        for name, (rows, scale, shift) in units.items()
    }
    frames = [pd.DataFrame(np.vstack(p), columns=["u", "v"]).assign(g=g) for g, p in parts.items()]
    groups = gj.fit_groups(pd.concat(frames).sample(frac=1, random_state=0), 2, by="g")
    assert set(groups) == set(units) and not groups.failed
    for name, pair in parts.items():
        fit, counts = groups[name], np.array([len(part) for part in pair])
        means, covariances = [p.mean(0) for p in pair], [np.cov(p.T, bias=True) for p in pair]
        assert (fit.status, fit.rows, fit.columns) == ("converged", counts.sum(), ("u", "v"))
        np.testing.assert_allclose(fit.params.means, means, rtol=1e-9)
        np.testing.assert_allclose(fit.params.covariances, covariances, rtol=1e-6)
        within = [
            multivariate_normal.logpdf(*a) for a in zip(pair, means, covariances, strict=True)
        ]
        total = sum(map(np.sum, within)) + counts @ np.log(counts / counts.sum())
        assert fit.log_likelihood == pytest.approx(total)
        assert fit.trace.objective[-1] == pytest.approx(total / fit.rows)


def test_a_group_does_not_depend_on_the_others():
    other = np.random.default_rng(0).normal(size=(500, 2))
    alone = gj.fit_groups(FAITHFUL, 2, np.zeros(272))[0]
    among = gj.fit_groups(np.vstack([other, FAITHFUL]), 2, np.r_[np.arange(500) % 9 + 1, [0] * 272])
    assert alone.log_likelihood == pytest.approx(OPTIMUM, abs=1e-3)
    np.testing.assert_allclose(among[0].params.means, alone.params.means, rtol=1e-10)


def test_a_small_group_says_when_no_row_shows_a_mean():
    x = np.vstack([part for _ in "ab" for part in blobs(np.random.default_rng(0), 40)])
    x[:40, 1] = np.nan
    groups = gj.fit_groups(x, 2, np.repeat(["a", "b"], 85))
    assert "says nothing" in groups["a"].notes[-1] and not groups["b"].notes


def test_awkward_groups_fall_back_or_are_named_and_lose_no_other():
    rng = np.random.default_rng(0)
    line = np.concatenate(blobs(rng, 30))[:, :1]
    parts = {
        "good": FAITHFUL,
        "tiny": FAITHFUL[:4],
        "same": np.ones((20, 2)),
        "two values": np.c_[line, line > 15],
        None: FAITHFUL[:3],
    }
    keys = [name for name, part in parts.items() for _ in part]
    groups = gj.fit_groups(np.vstack(list(parts.values())), 2, keys)
    assert groups["good"].log_likelihood == pytest.approx(OPTIMUM, abs=1e-3)
    assert list(groups) == ["good", "two values"] and list(groups.failed) == ["tiny", "same"]
    assert groups["two values"].status == gj.fit(parts["two values"], 2).status
    assert "3 rows with no group" in repr(groups) and '"tiny": it needs 6 rows and has 4' in repr(
        groups
    )
    with pytest.raises(KeyError, match="needs 6"):
        groups["tiny"]


def test_keys_may_be_arrow_views_and_no_row_is_counted_out_twice():
    keys = pd.array(["a", "b", None, "a"] * 68, pd.ArrowDtype(pa.string_view()))
    frame = pd.DataFrame(np.where(np.arange(272)[:, None] == 2, np.nan, FAITHFUL)).assign(g=keys)
    groups = gj.fit_groups(frame, 2, "g")
    assert {key: fit.rows for key, fit in groups.items()} == {"a": 136, "b": 68}
    assert "1 row with no numbers" in repr(groups) and "67 rows with no group" in repr(groups)


def test_weights_and_missing_cells_give_the_closed_form_of_a_diagonal_family():
    rng = np.random.default_rng(0)
    x, keys, counts = rng.normal(size=(120, 2)), np.arange(120) % 3, rng.integers(0, 4, 120)
    x[rng.random(x.shape) < 0.2] = np.nan
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(n=counts)
    for key, fit in gj.fit_groups(frame, 1, keys, weights="n", family="diag").items():
        repeated = x[keys == key].repeat(counts[keys == key], 0)
        mean, std = np.nanmean(repeated, 0), np.nanstd(repeated, 0)
        np.testing.assert_allclose(fit.params.means[0], mean, atol=1e-4)
        assert fit.log_likelihood == pytest.approx(np.nansum(norm(mean, std).logpdf(repeated)))
        assert fit.weight == (~np.isnan(repeated).all(1)).sum()


def test_a_short_budget_and_ctrl_c_are_not_called_converged(monkeypatch):
    x, keys = np.random.default_rng(0).normal(size=(600, 2)), np.arange(600) % 2
    assert set(gj.fit_groups(x, 2, keys, max_passes=2).table["status"]) == {"budget"}

    def interrupt(self, finished, runs, passes):
        if passes:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "update", interrupt)
    assert set(gj.fit_groups(x, 2, keys, tol=0).table["status"]) == {"interrupted"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"by": [1, 2]}, "one value for each of 272"),
        ({"by": "site"}, 'no column "site"'),
        ({"by": np.arange(272)}, "no group could be fitted"),
        ({"by": np.full(272, np.nan)}, "272 rows with no group"),
        ({"by": np.zeros(272), "prior": gj.Prior()}, "prior="),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        gj.fit_groups(FAITHFUL, 2, **settings)


def test_parallel_groups_that_k_means_cuts_across_get_another_start():
    rng = np.random.default_rng(0)
    sides = rng.integers(2, size=(40, 160))
    x = (rng.normal(size=(40, 160, 2)) * [30, 1] + sides[..., None] * [0, 8]) @ [[1, 1], [-1, 1]]
    by = np.arange(40).repeat(160)

    def found(**options):
        fits = gj.fit_groups(x.reshape(-1, 2), 2, by, **options).values()
        agree = [np.mean(f.predict(a) == s) for f, a, s in zip(fits, x, sides, strict=True)]
        return sum(abs(share - 0.5) > 0.48 for share in agree)

    assert found(seeds=1) < 36 and found() == 40


def test_a_long_group_counts_every_row_and_weight_though_its_starts_see_few():
    rng = np.random.default_rng(0)
    parts, counts = blobs(rng, 600), rng.integers(0, 4, 1205)
    x = np.vstack([np.zeros((3, 2)), *parts])
    weights, by = np.r_[0, 0, 0, counts], np.r_[0, 0, 0, np.ones(1205)]
    fit = gj.fit_groups(x, 2, by, weights=weights)[1]
    for mean, part, own in zip(fit.params.means, parts, np.split(counts, [600]), strict=True):
        np.testing.assert_allclose(mean, np.average(part, 0, own), rtol=1e-9)
    assert fit.log_likelihood == pytest.approx(fit.score_samples(x[3:]) @ counts)


def test_groups_with_fewer_clusters_than_components_are_sound():
    x = np.random.default_rng(0).normal(size=(300 * 60, 1))
    groups = gj.fit_groups(x, 2, np.arange(300).repeat(60))
    assert set(groups.table["status"]) == {"converged"}
    assert min(fit.params.weights.min() for fit in groups.values()) * 60 > 1.5


def test_a_converged_group_gains_under_tol_from_a_thousand_em_steps():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(60, 100)) + rng.uniform(0, 6, (60, 1)) * (np.arange(100) % 2)
    for i, fit in gj.fit_groups(x.ravel(), 2, np.arange(60).repeat(100), seeds=1).items():
        more = gj.fit(x[i], solver="em", init=fit.params, max_passes=1000, tol=0)
        assert fit.status == "converged"
        assert more.log_likelihood - fit.log_likelihood < 100 * 1e-6


def test_a_cluster_too_small_for_its_columns_needs_no_fit_of_its_own(monkeypatch):
    rng = np.random.default_rng(0)
    centres = np.array([[-6.0], [6], [0]]) * np.ones(6) + [[0], [0], [1]] * np.eye(6)[0] * 12
    x = np.concatenate([centres.repeat([70, 70, 4], 0) + rng.normal(size=(144, 6))] * 5)
    monkeypatch.setattr("gmm_jax.fitting.groups.fit.fit", None)
    groups = gj.fit_groups(x + rng.normal(size=x.shape) / 3, 3, np.arange(5).repeat(144))
    assert [fit.sound for fit in groups.values()] == [True] * 5


@pytest.mark.parametrize(
    "keys",
    [
        pd.array([2**60, 2**60 + 1, None], "Int64"),
        pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo"),
        pd.date_range("2020-01-01", periods=2),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.cut([1, 2], 2),
        pd.Categorical([7, 9, None]),
        np.array([1, "1"], object),
    ],
)
def test_a_column_gives_its_keys_unchanged(keys, tmp_path):
    keys = pd.Series(keys)
    frame = pd.DataFrame(FAITHFUL[:60], columns=["a", "b"])
    sources = [frame.assign(key=keys.repeat(60 // len(keys)).array)]
    if keys.dtype.kind in "iM" or isinstance(keys.dtype, pd.PeriodDtype):
        sources[0].to_parquet(path := tmp_path / "a.parquet")
        sources.append(path)
    for source in sources:
        assert list(gj.fit_groups(source, 1, "key")) == keys.dropna().tolist()


def test_a_run_that_outlasts_a_call_keeps_climbing_to_the_optimum():
    x = np.random.default_rng(0).normal(size=(40 * 1000, 1))
    fits = gj.fit_groups(x, 3, np.arange(40).repeat(1000))
    group = max(fits, key=lambda name: fits[name].passes)
    fit, rows = fits[group], x.reshape(40, -1)[group]
    assert fit.passes > 64 and np.diff(fit.trace.objective).min() > -1e-12
    more = gj.fit(rows, init=fit.params, solver="em", max_passes=1000, tol=0)
    assert more.log_likelihood - fit.log_likelihood < 1e-6 * len(rows)


def test_a_column_with_few_values_is_named():
    x = np.random.default_rng(0).normal(size=(300, 2)).round() % [9, 4]
    assert 'Column "x2" has only 4' in gj.fit_groups(x, 1, np.arange(300) % 3).notes[-1]
