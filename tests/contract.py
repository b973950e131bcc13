"""The behaviour that every family shares. A family's tests subclass `Contract`."""

import pickle
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from presentation import Presentation

import bayes_sens as bs
from bayes_sens._core import arrays as xp
from bayes_sens._core.terms import stored_name
from bayes_sens._priors.interpreter import interpret
from benchmarks.complete_models import SAME_LIKELIHOOD, compare

# NUTS on each of their complete-data models is too slow for the suite.
BENCHMARKED = (
    bs.BRDTable,
    bs.Censoring,
    bs.Heckman,
    bs.HiddenConfounder,
    bs.IncompleteTable,
    bs.LocalMisspecification,
    bs.MeasurementError,
    bs.MetaAnalysis,
    bs.MissingOutcome,
)


def mcse(draws, **options):
    return float(az.mcse(np.asarray(draws), **options))


def replicated(problem, rng, values, rows):
    """Return a problem on data simulated from another's model, and the true estimands."""
    family, truth = problem._family.simulate(rng, values, rows)
    return bs.Problem(family), truth


def assert_same_posterior(first, second, name):
    """Compare means and 10% and 90% quantiles within 4.5 Monte Carlo standard errors."""
    first, second = np.asarray(first), np.asarray(second)
    if np.ptp(first) < 1e-9 * (1 + np.abs(first).max()):
        np.testing.assert_allclose(second, first.flat[0], atol=1e-8)
        return
    assert abs(first.mean() - second.mean()) < 4.5 * np.hypot(mcse(first), mcse(second)), name
    for p in (0.1, 0.9):
        error = np.hypot(*(mcse(x, method="quantile", prob=p) for x in (first, second)))
        assert abs(np.quantile(first, p) - np.quantile(second, p)) < 4.5 * error, (name, p)


def assert_usable(problem, priors):
    """Check the names and the dims, and that the density and the estimands exist at the start."""
    model = problem.complete_model(priors)
    names = [stored_name(e.variable) for e in problem.estimands.values()]
    assert {*names, *map(stored_name, problem.parameters)} <= set(model.named_vars)
    assert model.observed_RVs or not problem._family.width
    joint = [entry.variable for entry in problem._prior_set(priors).covering(problem.parameters)]
    for variable in model.unobserved_RVs:
        assert not variable.ndim or variable.name in (*model.named_vars_to_dims, *joint)
    outputs = [model.logp(), *model.replace_rvs_by_values([model[name] for name in names])]
    start = model.initial_point(0)
    results = interpret(model.value_vars, outputs)(*(start[v.name] for v in model.value_vars))
    assert all(np.isfinite(result).all() for result in results)


def assert_agreement(problem, priors, allowance):
    gap, error, name, r_hat, _ = compare(problem, priors, draws=600, chains=2)
    assert gap < 4 * error + allowance, name
    assert r_hat < 1.05


@cache
def _built(case):
    problem = case().make()
    return problem, problem.fit(case.priors, random_seed=1)


class Contract(Presentation):
    """Subclasses give `make()`, `priors`, and `fixed`: a value for each sensitivity parameter."""

    allowance = SAME_LIKELIHOOD
    """How far NUTS on the complete-data model may lie from the fit, in posterior SDs."""

    @pytest.fixture
    def problem(self):
        return _built(type(self))[0]

    @pytest.fixture
    def fit(self):
        return _built(type(self))[1]

    def test_shapes(self, problem, fit):
        names = list(problem.estimands)
        estimate = problem.estimate(self.fixed)
        assert list(estimate.index) == names
        assert list(estimate.columns[:4]) == ["estimate", "se", "lower", "upper"]
        assert np.isfinite(estimate.iloc[:, :4]).all(axis=None)
        comparison = fit.compare()
        assert comparison.index.names == ["estimand", "method"]
        assert list(comparison.columns) == ["estimate", "lower", "upper"]
        assert comparison[["lower", "upper"]].notna().all(axis=None)
        assert set(problem.bounds().index) < set(comparison.index)
        assert list(fit.ignorance().index) == names
        assert fit.ignorance()["ignorance_share"].between(0, 1).all()
        r_hat = fit.diagnose()["r_hat"]
        draws = {name: fit.draws(name).values for name in r_hat.index}
        varying = [name for name, x in draws.items() if np.ptp(x) > 1e-12 * np.abs(x).max()]
        assert varying
        assert (r_hat[varying] < 1.02).all()
        assert {"posterior", "prior", "sample_stats", "observed_data"} <= set(fit.idata.children)
        for name in [*names, *problem.parameters]:
            assert dict(fit.draws(name).sizes) == {"chain": 4, "draw": 1000}

    def test_sweep_agrees_with_estimate(self, problem):
        expected = problem.estimate(self.fixed)
        for name, value in self.fixed.items():
            others = {k: v for k, v in self.fixed.items() if k != name}
            swept = problem.sweep({name: [value]}, at=others)
            assert swept["estimate"].dims == (name, "estimand")
            np.testing.assert_allclose(swept["upper"][0], expected["upper"], rtol=1e-5, atol=1e-9)

    @pytest.mark.parametrize("interval", ["auto", "wald"])
    def test_intervals_nest(self, problem, fit, interval):
        comparison = fit.compare(interval=interval)
        pairs = [
            ("ignorance", "uncertainty_pointwise"),
            ("uncertainty_pointwise", "uncertainty"),
            ("ignorance_over_prior", "uncertainty_over_prior"),
            ("ignorance_over_prior", "ignorance"),
            ("uncertainty_over_prior", "uncertainty"),
            ("ignorable", "working_model"),
            ("working_model", "double_variance"),
        ]
        for name, se in problem.estimate(self.fixed)["se"].items():
            rows = comparison.loc[name]
            for inner, outer in pairs:
                if inner in rows.index and outer in rows.index:
                    assert rows.loc[outer, "lower"] <= rows.loc[inner, "lower"] + 1e-4 * se + 1e-9
                    assert rows.loc[outer, "upper"] >= rows.loc[inner, "upper"] - 1e-4 * se - 1e-9

    def test_ignorance_holds_the_estimate_at_the_null(self, problem):
        if any(p.null < p.range[0] or p.null > p.range[1] for p in problem.parameters.values()):
            pytest.skip("the data rule out the null")
        at, rows = problem.estimate(), problem.bounds().xs("ignorance", level="method")
        slack = 1e-4 * at["se"] + 1e-9
        assert at["estimate"].between(rows["lower"] - slack, rows["upper"] + slack).all()

    def test_no_value_in_the_ranges_beats_the_bounds(self, problem, fit):
        rng = np.random.default_rng(0)
        ranges = {
            name: tuple(np.clip(fit.draws(name).quantile([0.1, 0.9]).values, *parameter.range))
            for name, parameter in problem.parameters.items()
            if not parameter.optional
        }
        bounds = problem.bounds(ranges)
        for _ in range(8):
            at = problem.estimate({name: rng.uniform(*span) for name, span in ranges.items()})
            for method, low, high in [
                ("ignorance", "estimate", "estimate"),
                ("uncertainty", "lower", "upper"),
            ]:
                rows, slack = bounds.xs(method, level="method"), 1e-3 * at["se"] + 1e-9
                assert (rows["lower"] <= at[low] + slack).all()
                assert (rows["upper"] >= at[high] - slack).all()

    def test_fixed_parameters_centre_the_posterior_on_the_estimate(self, problem):
        fit = problem.fit(self.fixed, random_seed=2)
        for name, row in problem.estimate(self.fixed).iterrows():
            # A posterior median and an estimate differ by a part of a standard error.
            assert abs(float(fit.draws(name).median()) - row["estimate"]) <= 0.5 * row["se"] + 1e-9
        assert (fit.ignorance()["ignorance_share"] == 0).all()

    def test_seeds_reproduce(self, problem, fit):
        name = next(iter(problem.estimands))
        copy = pickle.loads(pickle.dumps(self.make()))
        assert np.array_equal(copy.fit(self.priors, random_seed=1).draws(name), fit.draws(name))
        assert not np.array_equal(copy.fit(self.priors, random_seed=3).draws(name), fit.draws(name))

    def test_a_fit_pickles(self, fit):
        fit.model  # noqa: B018  A model that has been built must not get in the way.
        copy = pickle.loads(pickle.dumps(fit))
        assert copy.diagnose(0.9).equals(fit.diagnose(0.9))

    def test_probability_lies_within_its_limits(self, problem, fit):
        name = next(iter(problem.estimands))
        threshold = float(fit.draws(name).quantile(0.3))
        above, below = (fit.probability(name, **{side: threshold}) for side in ("above", "below"))
        assert above["posterior"] == pytest.approx(0.7, abs=0.01)
        assert above["lower"] == pytest.approx(1 - below["upper"], abs=0.01)
        for each in (fit, problem.fit(self.fixed, random_seed=2)):
            for name in problem.estimands:
                draws = each.draws(name).values
                # A threshold that equals a draw would be at the mercy of rounding.
                for threshold in np.quantile(draws, [0.03, 0.3, 0.9]) - 1e-6 * draws.std():
                    posterior, lower, upper = each.probability(name, above=threshold)
                    assert lower <= posterior <= upper, name

    def test_the_pymc_model_derives_the_same_quantities(self, fit):
        model, posterior = fit.model, fit._draws
        with pytensor.config.change_flags(linker="py", cxx=""):
            derived = pytensor.function(
                model.free_RVs, model.deterministics, mode=xp.INTERPRETED, on_unused_input="ignore"
            )
        for draw in (0, 500):
            at = posterior.isel(chain=0, draw=draw)
            with np.errstate(all="ignore"):
                results = derived(*(at[v.name].values for v in model.free_RVs))
            for variable, result in zip(model.deterministics, results, strict=True):
                np.testing.assert_allclose(result, at[variable.name], rtol=1e-6, atol=1e-8)
        # The rows themselves stand for the estimates' errors.
        observed = {"beta_error", *fit.idata["observed_data"].data_vars}
        assert {v.name for v in model.observed_RVs} <= observed

    def test_the_samplers_agree(self, problem, fit):
        if not self.nuts:
            pytest.skip("another case of this family runs NUTS")
        assert fit.sampler == "direct"
        trace = pm.sample(
            model=problem.model(self.priors), chains=4, random_seed=1, target_accept=0.9, quiet=True
        )["posterior"]
        for name, estimand in problem.estimands.items():
            other = trace[stored_name(estimand.variable)]
            other = other if estimand.term is None else other.isel(term=estimand.term)
            assert_same_posterior(fit.draws(name), other, name)
        for name in problem.parameters:
            assert_same_posterior(fit.draws(name), trace[stored_name(name)], name)

    def test_the_complete_model_is_labelled_and_finite(self, problem):
        if not self.has_complete_model(problem):
            with pytest.raises(bs.InputError, match=r"bs\.OwnModel"):
                problem.complete_model(self.priors)
            return
        assert_usable(problem, self.priors)

    def test_nuts_on_the_complete_model_agrees_with_the_fit(self, problem):
        if isinstance(problem, BENCHMARKED) or not self.has_complete_model(problem):
            pytest.skip("benchmarks/complete_models.py has this family")
        assert_agreement(problem, self.priors, self.allowance)

    def has_complete_model(self, problem):
        """Clusters and survey designs say how the rows were drawn, not how the data arose."""
        facts = problem._family.facts
        return "Clusters" not in facts and "survey" not in facts.get("Errors", "")

    def test_arviz_takes_the_draws(self, problem, fit):
        assert len(az.summary(fit.idata)) >= len(problem.estimands)
        name = stored_name(next(iter(problem.estimands.values())).variable)
        assert az.plot_trace_dist(fit.idata, var_names=[name]).viz["figure"].item().axes
        assert az.plot_prior_posterior(fit.idata, var_names=[name]).viz["figure"].item().axes
