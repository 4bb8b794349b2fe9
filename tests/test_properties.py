"""Invariants, over seeded random problems. Shapes are fixed, so that little is compiled."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same_mixture, groups

import gmm_jax as gj

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def table(seed):
    rng = np.random.default_rng(seed)
    return groups(rng, rng.normal(size=(3, 2)) * 6, rng.integers(40, 100, 3))[0], rng


@seeded
@given(seeds, st.sampled_from(["kmeans++", "random-rows", "random-responsibilities"]))
def test_em_climbs_with_its_bound_between_successive_objectives(seed, init):
    trace = gj.fit(table(seed)[0], 3, solver="em", init=init, seed=seed, max_passes=30, tol=0).trace
    assert (trace.objective[:-1] <= trace.bound[1:] + 1e-12).all()
    assert (trace.bound[1:] <= trace.objective[1:] + 1e-12).all()


@seeded
@given(seeds, st.floats(-8, 8), st.floats(-1e5, 1e5))
def test_a_change_of_units_changes_only_the_units(seed, power, offset):
    x, scale = table(seed)[0], np.array([10**power, 3.0])
    plain, other = gj.fit(x, 3), gj.fit((x + offset) * scale, 3)
    assert other.log_likelihood == pytest.approx(
        plain.log_likelihood - len(x) * np.log(scale).sum(), abs=1e-4
    )
    np.testing.assert_allclose(other.params.means / scale - offset, plain.params.means, atol=1e-2)


@seeded
@given(seeds)
def test_row_order_does_not_matter(seed):
    x, rng = table(seed)
    assert_same_mixture(gj.fit(x, 3).params, gj.fit(rng.permutation(x), 3).params, 1e-3)


@seeded
@given(seeds, st.sampled_from(["kmeans++", "random-rows", "random-responsibilities"]))
def test_integer_weights_equal_repeated_rows_from_the_start(seed, init):
    x, rng = table(seed)
    weights, options = (
        rng.integers(0, 4, len(x)),
        {"solver": "em", "init": init, "max_passes": 5, "tol": 0},
    )
    weighted, repeated = (
        gj.fit(x, 3, weights=weights, **options),
        gj.fit(x.repeat(weights, 0), 3, **options),
    )
    assert_same_mixture(weighted.params, repeated.params, 1e-8)
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-7)
