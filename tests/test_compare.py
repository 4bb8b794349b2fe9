"""`compare` on Old Faithful. Tests share shapes, since compiling is most of their time."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

import gmm_jax as gj
from gmm_jax.comparison import entrants, tuning
from gmm_jax.comparison.arena import Arena
from gmm_jax.engine.progress import Progress

X = pd.read_csv(gj.dataset("faithful")).to_numpy(float)
OPTIONS = {"seeds": 8, "init": "random-rows", "max_passes": 400}
QUICK = OPTIONS | {"solvers": "em", "held_out": 0}
TIMES = ["seconds", "seconds_to_target"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Damped:
    """EM that goes only part of the way. Rates over 2 overshoot ever further."""

    learning_rate: float | None = None
    tunable = True

    def init(self, model, params):
        return None

    def step(self, model, state, stats):
        old, new = stats.params, model.m_step(stats)
        return state, jax.tree.map(lambda a, b: a + self.learning_rate * (b - a), old, new)


@pytest.fixture(scope="module")
def study():
    return gj.compare(X, 2, solvers=["em", "adam", "em"], **OPTIONS)


def start(*means, variances=(1.0, 30.0)):
    return gj.Params.from_moments([0.5, 0.5], np.array(means), np.tile(variances, (2, 1)))


def test_every_solver_finds_the_published_optimum(study):
    assert study.summary["solver"].tolist() == ["em", "adam", "em-2"]
    assert study.summary["best"].tolist() == pytest.approx([-1130.264] * 3, abs=1e-3)
    assert study.best.score_samples(X).sum() == pytest.approx(-1130.264, abs=1e-3)
    top = study.runs[(study.runs["log_likelihood"] + 1130.264).abs() < 1e-4 * len(X)]
    assert study.optima.loc[1, study.solvers].to_dict() == top["solver"].value_counts().to_dict()


def test_solvers_share_starts_and_a_copy_ties(study):
    em, adam = (study.traces[name].objective[:, 0] for name in ("em", "adam"))
    assert adam == pytest.approx(em, abs=1e-12)
    assert len(set(em)) == study.runs["start"].nunique() == 8
    copy = study.pairs.set_index(["a", "b"]).loc["em", "em-2"]
    assert (copy["level"], copy["as_fast"]) == (8, 8) and pd.isna(copy["winner"])


def test_runs_from_given_starts_match_scikit_learn():
    starts = [start([1.5 + i / 9, 70], [4, 60 + i]) for i in range(8)]
    ours = gj.compare(X, **QUICK | {"init": starts, "max_passes": 5, "tol": 0})
    for params, found in zip(starts, ours.runs["log_likelihood"], strict=True):
        theirs = GaussianMixture(
            2, reg_covar=0, max_iter=5, tol=0, weights_init=params.weights,
            means_init=params.means, precisions_init=np.linalg.inv(params.covariances),
        )  # fmt: skip
        with pytest.warns(UserWarning, match="converge"):
            assert found / len(X) == pytest.approx(theirs.fit(X).score(X), abs=1e-6)
    assert ours.optima.empty and set(ours.runs["status"]) == {"budget"}


def test_the_recorded_call_repeats_exactly_and_so_does_a_resumed_one(tmp_path, monkeypatch):
    first = gj.compare(X, 2, solvers=["em", "adam"], **OPTIONS)
    again = eval(first.settings["call"], {"gj": gj, "x": X})
    options = OPTIONS | {"solvers": ["em", "adam"], "checkpoint": tmp_path}
    with monkeypatch.context() as patch:
        interrupt(patch, "running adam")
        assert gj.compare(X, 2, **options).interrupted
    for other in (again, gj.compare(X, 2, **options)):
        assert other.runs.drop(columns=TIMES).equals(first.runs.drop(columns=TIMES))
        assert other.tuning.equals(first.tuning) and other.held_out.equals(first.held_out)


def test_a_run_is_the_same_alone(study):
    alone = gj.compare(X, 2, **QUICK | {"seeds": 1}).traces["em"].objective[0]
    assert alone == pytest.approx(study.traces["em"].objective[0, : len(alone)], abs=1e-10)


def test_the_target_is_reached_where_the_trace_says(study):
    best = study.runs.groupby("seed")["objective"].max()
    for run in study.runs.itertuples():
        passes, objective, _ = (a[run.seed] for a in study.traces[run.solver])
        expected = next(iter(passes[objective >= best[run.seed] - 1e-4]), np.nan)
        assert run.passes_to_target == pytest.approx(expected, nan_ok=True)


def test_tuning_finds_the_full_em_step_on_other_starts(monkeypatch):
    asked, starts = [], Arena.starts
    monkeypatch.setattr(Arena, "starts", lambda a, runs: asked.append(runs) or starts(a, runs))
    tuned = gj.compare(X, 2, **QUICK | {"solvers": {"mine": Damped()}})
    assert tuned.tuning["rate"].tolist() == list(tuning.RATES)
    assert tuned.summary.loc[0, "learning_rate"] == 1
    assert len(asked) == 2 and not set(asked[0]) & set(asked[1])
    em = gj.compare(X, 2, **QUICK)
    assert tuned.runs["passes_to_target"].equals(em.runs["passes_to_target"])


def test_held_out_scores_match_scikit_learn_and_scipy(study):
    order = np.random.default_rng([0, 0, 1]).permutation(len(X))
    test, train = X[order[:68]], X[order[68:]]
    single = multivariate_normal(train.mean(0), np.cov(train.T, bias=True)).logpdf(test).mean()
    theirs = GaussianMixture(2, reg_covar=0, tol=1e-12, random_state=0).fit(train).score(test)
    assert study.settings["split"]["single_gaussian"] == pytest.approx(single, abs=1e-6)
    assert study.summary["held_out"].tolist() == pytest.approx([theirs] * 3, abs=1e-4)


def test_a_collapsed_run_is_counted_and_never_best():
    x = np.r_[X, np.full((60, 2), [3.0, 99.0])]
    trap, fair = start([3, 99], [3.5, 70], variances=(0.1, 2.0)), start([2, 55], [4.3, 85])
    mixed = gj.compare(x, **QUICK | {"init": [trap] + [fair] * 7})
    collapsed, sound = mixed.runs.iloc[0], mixed.runs.iloc[1]
    assert (collapsed["status"], sound["status"]) == ("degenerate", "converged")
    assert collapsed["log_likelihood"] > sound["log_likelihood"] == mixed.best.log_likelihood
    assert mixed.summary.loc[0, ["degenerate", "best"]].tolist() == [1, sound["log_likelihood"]]
    assert any("only 2 of the 8 starts" in note.lower() for note in mixed.notes)

    lost = gj.compare(x, **QUICK | {"init": [trap] * 8, "solvers": ["em", "em"]})
    assert lost.verdict.winner is None and "no run ended in a sound fit" in str(lost.verdict)


def interrupt(monkeypatch, stage, after=0):
    """Press Ctrl-C in a stage, once it has made that many passes."""

    def update(progress, finished, runs, passes):
        if progress.stage == stage and passes >= after:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "update", update)


def test_ctrl_c_keeps_what_there_is_and_blames_no_solver(monkeypatch):
    interrupt(monkeypatch, "running adam", after=1)
    cut = gj.compare(X, 2, solvers=["em", "adam", "em"], **OPTIONS | {"tol": 0})
    assert cut.solvers == ["em", "adam"] and "interrupted" in set(cut.runs["status"])
    assert cut.pairs.empty and "Interrupted before adam and em-2" in str(cut.verdict)
    assert cut.best.log_likelihood == pytest.approx(-1130.264, abs=1e-3)


def test_solvers_come_in_any_form():
    assert list(entrants.named("EM")) == ["em"]
    assert list(entrants.named(optax.sgd(0.1))) == ["optax"]
    several = [optax.sgd(0.1), optax.sgd(0.2), optax.rmsprop, Damped()]
    assert list(entrants.named(several)) == ["optax", "optax-2", "rmsprop", "Damped"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solvers": []}, "solvers is empty"),
        ({"solvers": ["em", "newton"]}, "unknown solver 'newton'"),
        ({"solvers": "riemannian", "family": "diag"}, "full family"),
        ({"solvers": optax.constant_schedule(0.1)}, "Give a schedule to an optimiser"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**5, "k": 250}, "GB of memory"),
        ({"margin": 0}, "margin must be"),
        ({"held_out": 1}, "under 1"),
        ({"init": "best"}, "init must be"),
        ({"fixed": "means"}, "needs init=Params"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gj.compare(X, **{"k": 2} | options)


def test_a_saved_study_comes_back_whole(study, tmp_path):
    study.save(tmp_path / "study.gmm")
    back = gj.load_study(tmp_path / "study.gmm")
    for table in ("runs", "pairs", "summary", "optima", "tuning", "held_out"):
        pd.testing.assert_frame_equal(getattr(back, table), getattr(study, table))
    assert (back.verdict, back.settings, back.notes) == (study.verdict, study.settings, study.notes)
    np.testing.assert_array_equal(back.traces["adam"], study.traces["adam"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_study_of_each_format_opens(version):
    old = gj.load_study(Path(__file__).parent / "formats" / f"study-{version}.gmm")
    assert old.solvers == ["em", "adam", "lbfgs"] and len(old.runs) == 24
    assert old.best.score_samples(old.sample).sum() == pytest.approx(-1130.264, abs=1e-3)


def test_a_profile_counts_starts_within_a_ratio_and_weighs_studies_equally(study):
    def costing(*costs):
        rows = [(s, i, c) for i, pair in enumerate(costs) for s, c in zip("ab", pair, strict=True)]
        runs = pd.DataFrame(rows, columns=["solver", "seed", "passes_to_target"])
        return replace(study, runs=runs, traces=dict.fromkeys("ab"))

    profile = gj.performance_profile([costing((10, 20), (np.nan, 5)), costing((40, 10))])
    assert profile.index.tolist() == [1, 2, 4]
    assert profile.to_dict("list") == {"a": [0.25, 0.25, 0.75], "b": [0.75, 1, 1]}


def test_counts_are_held_out_like_repeated_rows():
    rng = np.random.default_rng(0)
    y = np.round(np.r_[rng.normal(0, 1.5, 6000), rng.normal(7, 1.5, 4000)])
    values, counts = np.unique(y, return_counts=True)
    study = gj.compare(values, 2, weights=counts, solvers="em", seeds=2)
    assert study.settings["split"]["held_out"] == pytest.approx(2500, abs=150)
    assert study.summary["held_out"][0] == pytest.approx(study.runs["objective"].max(), abs=0.05)


def test_held_out_fits_do_not_begin_from_starts_that_saw_the_held_out_rows(study):
    options = QUICK | {"max_passes": 0, "held_out": 0.25}
    given = gj.compare(X, **options | {"init": [study.best.params] * 8})
    assert given.held_out.equals(gj.compare(X, 2, **options | {"init": "kmeans++"}).held_out)


def test_the_verdict_gives_every_caveat():
    options = {"solvers": ["em", optax.sgd(1e-3)], "init": [start([2, 55], [4, 85])] * 8}
    verdict = str(gj.compare(X, **QUICK | options).verdict)
    assert verdict.endswith("all 8 starts were the same, and most runs of optax ran out of passes.")
