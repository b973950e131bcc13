from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import statsmodels.api as sm
from contract import Contract, mcse, replicated
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED
from bayes_sens.plot._heckman import heckman_profile

METHODS = pytest.mark.parametrize("method", ["moments", "likelihood"])
AT = {"rho": 0.6}


@cache
def log_wage(method="moments", errors="robust"):
    selection = "~ nwifeinc + educ + exper + I(exper**2) + age + kidslt6 + kidsge6"
    return bs.Heckman(
        "log(wage) ~ educ + exper + I(exper**2)",
        bs.datasets.mroz(),
        selection,
        method,
        errors=errors,
    )


@cache
def raw_wage():
    formula, selection = (
        "wage ~ exper + I(exper**2) + educ + city",
        "~ age + I(age**2) + faminc + kids + educ",
    )
    return bs.Heckman(formula, bs.datasets.mroz(), selection, "likelihood", errors="classical")


def sample(size=200, rho=0.6, seed=0):
    """The slope is 0.5. The column `full` is the outcome before hiding."""
    rng = np.random.default_rng(seed)
    x, z, selecting, own = rng.normal(size=(4, size))
    full = 1 + 0.5 * x + 2 * (rho * selecting + np.sqrt(1 - rho**2) * own)
    y = np.where(0.3 + 0.6 * x + 0.7 * z + selecting > 0, full, np.nan)
    return pd.DataFrame({"y": y, "full": full, "x": x, "z": z, "site": np.arange(size) // 4})


def make(data, method="moments", formula="y ~ x", selection="~ x + z", **options):
    return bs.Heckman(formula, data, selection, method, **options)


def numbers(problem, at=AT):
    return problem.estimate(at).iloc[:, :4].to_numpy()


def by_hand(y, x, z, rho):
    """Return the moment estimates at rho, then the two-step coefficients and rho."""
    seen, w, psi = ~np.isnan(y), np.column_stack([np.ones(len(y)), x, z]), np.zeros(3)
    for _ in range(7):
        a = (2 * seen - 1) * (w @ psi)
        mills = np.exp(-(a**2) / 2) / np.sqrt(2 * np.pi) / special.ndtr(a)
        psi += np.linalg.solve(w.T * mills * (a + mills) @ w, w.T @ ((2 * seen - 1) * mills))
    design, a, mills, y = w[seen, :2], a[seen], mills[seen], y[seen]
    (beta, pull), (squares, _) = (part.T for part in np.linalg.lstsq(design, np.c_[y, mills])[:2])
    k = (a @ mills + mills @ design @ pull) / (len(y) - 2)
    theta = beta - rho * np.sqrt(squares / (len(y) - 2) / (1 - rho**2 * k)) * pull
    two, (squares,) = np.linalg.lstsq(np.c_[design, mills], y)[:2]
    sigma = np.sqrt(squares / len(y) + two[2] ** 2 * np.mean(mills * (mills + a)))
    return np.r_[theta, theta @ [1, x.mean()], two[:2], two[2] / sigma]


class TestMoments(Contract):
    priors, fixed = {"rho": pm.Normal.dist(0.1, 0.3)}, AT

    def make(self):
        return log_wage()


class TestLikelihood(Contract):
    nuts = "slow"
    priors, fixed = {"rho": pm.Normal.dist(0.4, 0.2)}, AT

    def make(self):
        return make(sample(), "likelihood")


class TestClusteredLikelihood(TestLikelihood):
    nuts = False

    def make(self):
        return make(sample(), "likelihood", cluster="site")


def test_equation_42_on_mroz():
    # From R's ui 0.1.1.
    bounds = log_wage().bounds({"rho": (-0.3, 0.3)}).loc[("educ", "ignorance")]
    assert_allclose(bounds[["lower", "upper"]], [0.09753232, 0.117447], atol=1e-6)


def test_the_likelihood_at_fixed_rho():
    # These and the other Mroz figures are from R's sampleSelection 1.2-12.
    columns = ["loglik", "estimate", "se", "sigma"]
    expected = {
        log_wage("likelihood", "classical"): [
            [-840.6069, 0.08505963, 0.01493166, 0.7325241],
            [-834.9634, 0.09733148, 0.01427835, 0.6789969],
            [-832.9012, 0.1074896, 0.01408022, 0.6632988],
            [-835.0034, 0.1172383, 0.01430634, 0.680171],
            [-845.8408, 0.1283904, 0.01525629, 0.7468469],
        ],
        raw_wage(): [
            [-1592.287, 0.3570275, 0.07360642, 3.595275],
            [-1582.02, 0.4252239, 0.0676673, 3.184954],
            [-1581.462, 0.4809623, 0.06647617, 3.093257],
            [-1580.096, 0.5352937, 0.06705264, 3.155194],
            [-1565.896, 0.5917358, 0.06777932, 3.304283],
        ],
    }
    for problem, values in expected.items():
        swept = problem.sweep({"rho": [-0.6, -0.3, 0, 0.3, 0.6]}).sel(estimand="educ")
        assert_allclose(swept.to_dataframe()[columns], values, rtol=1e-5)


def test_maximum_likelihood_and_two_step_on_mroz():
    problem = log_wage("likelihood")
    full, two = problem.maximum_likelihood(), problem.two_step()
    assert_allclose(full.loc[["rho", "educ"], "estimate"], [0.02660697, 0.1083502], atol=1e-5)
    assert full["loglik"].iloc[0] == pytest.approx(-832.8851, abs=1e-4)
    assert_allclose(two.loc[["rho", "educ"], "estimate"], [0.04861433, 0.1090655], atol=1e-6)
    assert problem.profile().idxmax() == pytest.approx(0.02660697, abs=1e-5)
    assert not problem._family.remarks()


def test_the_global_mode_is_found_and_blamed_on_the_errors(tmp_path):
    problem = raw_wage()
    expected = [[0.9930819, 0.665679, -1479.654], [-0.1319586, 0.4570051, -1581.258]]
    assert_allclose(problem.modes()[["rho", "educ", "loglik"]], expected, rtol=1e-4)
    with pytest.warns(UserWarning, match="error distribution, not the prior"):
        fit = problem.fit({"rho": pm.Normal.dist(0, 0.3)}, random_seed=0)
    assert float(fit.draws("rho").min()) > 0.9
    assert "error distribution" in str(fit.explain())
    fit.save(tmp_path / "fit.nc")
    marked = heckman_profile(bs.load(tmp_path / "fit.nc")).lines[1].get_xdata()
    assert_allclose(marked, [-0.132, 0.993], atol=0.02)


def test_skewed_errors_do_not_mislead_the_default():
    rng = np.random.default_rng(2)
    x = rng.normal(size=10_000)
    y = 1 + 0.5 * x + (rng.gamma(16, size=x.size) - 16) / 4  # The skewness is 0.5.
    data = pd.DataFrame(
        {"x": x, "y": np.where(0.5 + 0.5 * x + rng.normal(size=x.size) > 0, y, np.nan)}
    )
    fit = make(data, selection="~ x").fit({"rho": pm.Normal.dist(0, 0.15)}, random_seed=0)
    assert fit.draws("x").quantile(0.025) < 0.5 < fit.draws("x").quantile(0.975)
    dragged = make(data, "likelihood", selection="~ x").maximum_likelihood()
    assert dragged.loc["x", "lower"] > 0.6
    assert "error distribution" in repr(dragged)


@METHODS
def test_the_true_rho_recovers_the_hidden_outcomes(method):
    data = sample(20_000)
    problem, complete = make(data, method), np.polyfit(data["x"], data["full"], 1)[::-1]
    (estimate, se), truth = numbers(problem).T[:2], np.append(complete, data["full"].mean())
    assert (abs(estimate - truth) < 3 * se).all()
    assert (abs(numbers(problem, {})[:, 0] - truth) > 8 * se).all()
    assert problem.estimate(AT)["sigma"].iloc[0] == pytest.approx(2, rel=0.02)
    # A long sweep of many rows is interpolated.
    swept = problem.sweep({"rho": [-0.5, 0.1, 0.6, 0.9]}).sel(rho=0.6)
    assert_allclose([swept["estimate"], swept["se"]], [estimate, se], rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_the_sandwich_matches_the_jackknife(cluster):
    data = sample(1000)
    if cluster:
        data = data.loc[np.repeat(data.index[:500], 2)].assign(site=np.arange(1000) // 2)
    units, columns = data["site"] if cluster else np.arange(1000), data[["y", "x", "z"]].to_numpy()
    left_out = [by_hand(*columns[units != unit].T, 0.9) for unit in set(units)]
    problem = make(data, cluster=cluster)
    found = pd.concat([problem.estimate({"rho": 0.9}), problem.two_step()])
    assert_allclose(found["estimate"], by_hand(*columns.T, 0.9), atol=1e-7)
    assert_allclose(found["se"], np.std(left_out, axis=0) * np.sqrt(len(left_out) - 1), rtol=0.03)


def test_full_standard_errors_match_a_general_optimiser():
    data = sample(400)
    seen, (y, x, z) = data["y"].notna().to_numpy(), data[["y", "x", "z"]].to_numpy().T

    def depth(v):
        index, error = v[3] + v[4] * x + v[5] * z, (y - v[0] - v[1] * x) / v[2]
        selected = special.log_ndtr((index + v[6] * error) / np.sqrt(1 - v[6] ** 2))
        observed = selected + stats.norm.logpdf(error) - np.log(v[2])
        return -np.where(seen, observed, special.log_ndtr(-index)).sum()

    best = optimize.minimize(
        depth,
        [1, 0.5, 2, 0.3, 0.6, 0.7, 0.6],
        method="Nelder-Mead",
        tol=1e-8,
        options={"maxiter": 5000},
    ).x
    hessian = optimize.approx_fprime(best, lambda v: optimize.approx_fprime(v, depth, 1e-5), 1e-5)
    found = make(data, "likelihood", errors="classical").maximum_likelihood().drop("mean")
    assert_allclose(found["estimate"], best[[0, 1, 6]], atol=1e-5)
    assert_allclose(found["se"], np.sqrt(np.diag(np.linalg.inv(hessian)))[[0, 1, 6]], rtol=2e-3)


def test_the_selection_test_is_a_t_test_of_the_mills_ratio():
    data = sample()
    problem = make(data, formula="y ~ 1", errors="classical")
    seen = data["y"].notna()
    index = sm.Probit(seen, sm.add_constant(data[["x", "z"]])).fit(disp=0).fittedvalues[seen]
    fit = stats.linregress(stats.norm.pdf(index) / stats.norm.cdf(index), data["y"][seen])
    test = problem.selection_test()
    expected = [fit.slope / sample()["y"].std(), fit.slope / fit.stderr, fit.pvalue]
    assert_allclose(test[["rho", "statistic", "p_value"]], expected)


def test_without_covariates_the_bias_is_the_worst_that_epsilon_allows():
    data = sample()
    problem, seen = make(data, formula="y ~ 1", selection="~ 1"), data["y"].notna().mean()
    row = problem.estimate({"rho": 1e-4}).loc["mean"]
    bias = row["estimate"] - data["y"].mean()
    assert bias**2 * seen / data["y"].var() == pytest.approx(row["epsilon"] ** 2 * (1 - seen))
    assert problem.local().efficiency()["mean"] == pytest.approx(seen)
    with pytest.raises(bs.InputError, match="Mills ratio is constant"):
        problem.two_step()


@METHODS
def test_copies_within_clusters_add_no_information(method):
    data = sample(300).assign(site=range(300))
    once, copied = (make(d, method, cluster="site") for d in (data, pd.concat([data] * 4)))
    assert_allclose(numbers(copied)[:, :2], numbers(once)[:, :2], rtol=0.015)
    fits = [problem.fit(TestLikelihood.priors, random_seed=0) for problem in (once, copied)]
    for name in ("x", "rho"):
        first, second = (fit.draws(name) for fit in fits)
        error = np.hypot(mcse(first, method="sd"), mcse(second, method="sd"))
        assert abs(first.std() - second.std()) < 4.5 * error


@METHODS
@given(seed=st.integers(0, 1000))
def test_weights_order_units_and_polars_change_nothing(method, seed):
    data = sample(80).assign(n=np.random.default_rng(seed).integers(4, size=80))
    rows = data.loc[data.index.repeat(data["n"])].sample(frac=1, random_state=seed)
    rows = rows.assign(y=1e6 * rows["y"], x=rows["x"] + 1e6, z=rows["z"].astype(str), unused=np.nan)
    cluster = "site" if seed % 3 == 1 else None
    counted = numbers(make(pl.from_pandas(data), method, weights="n", cluster=cluster))
    assert_allclose(numbers(make(rows, method, cluster=cluster))[1:] / 1e6, counted[1:], atol=1e-5)


@METHODS
def test_with_nothing_missing_ignorance_has_no_width(method):
    data = sample()
    problem = make(data, method, "full ~ x")
    slope = np.polyfit(data["x"], data["full"], 1)[0]
    assert_allclose(problem.bounds().loc[("x", "ignorance"), ["lower", "upper"]], slope)
    assert np.isfinite(problem.fit(TestMoments.priors, random_seed=0).draws("x")).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": np.nan}, {}, "No value of the outcome 'y'"),
        ({"y": lambda d: d["full"].where(d.index < 2)}, {}, "more rows"),
        ({"z": lambda d: d["z"].where(d.index > 0)}, {}, "'z'"),
        ({"z": lambda d: 2 * d["x"]}, {}, "'z' is collinear with 'x'"),
        ({"n": 0.5}, {"weights": "n"}, "'n'"),
        ({"site": 1}, {"cluster": "site"}, "cluster"),
        ({"rho": lambda d: d["x"]}, {"formula": "y ~ rho"}, "two things"),
        ({}, {"selection": "seen ~ z"}, "right side"),
        ({}, {"selection": "~ age"}, "'age'"),
        ({}, {"method": "2step"}, "moments"),
    ],
)
def test_unusable_input_is_refused(change, options, message):
    with pytest.raises(bs.InputError, match=message):
        make(sample().assign(**change), **options)


def test_a_group_in_which_nobody_is_selected_leaves_the_coefficients_alone():
    data = sample().assign(barred=lambda d: d["y"].isna() & (d.index < 20))
    found = numbers(make(data, selection="~ x + z + barred"))
    expected = numbers(make(data[~data["barred"]]))
    assert abs(found[1, 0] - expected[1, 0]) < 0.1 * expected[1, 1]


def test_a_profile_needs_the_likelihood():
    for call in (log_wage().profile, lambda: heckman_profile(log_wage())):
        with pytest.raises(bs.InputError, match='method="likelihood"'):
            call()


def test_default_intervals_cover_in_fifty_rows():
    problem, rng, covered = make(sample()), np.random.default_rng(0), 0
    for _ in range(300):
        simulated, truth = replicated(problem, rng, problem._family.fitted | AT, 50)
        lower, upper = numbers(simulated).T[2:]
        covered += (lower <= truth) & (truth <= upper)
    assert (covered >= stats.binom.ppf(0.001, 300, 0.95)).all()


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
def test_replicates_resemble_the_selected_outcomes():
    data = sample(400)
    fit = make(data, "likelihood", errors="classical").fit(AT, draws=300, random_seed=0)
    fit.add_posterior_predictive()
    fit.add_log_likelihood()
    replicates = fit.idata["posterior_predictive"]["outcome"]
    assert float(replicates.mean()) == pytest.approx(data["y"].mean(), abs=0.04)
    assert fit.idata["log_likelihood"]["outcome"].shape == (4, 300, 400)
    by_pymc = pm.sample_posterior_predictive(
        fit.idata.isel(draw=slice(25)),
        fit.model,
        random_seed=1,
        progressbar=False,
        compile_kwargs={"mode": INTERPRETED},
    )["posterior_predictive"]["outcome"]
    assert float(by_pymc.mean()) == pytest.approx(data["y"].mean(), abs=0.04)


def test_clustered_intervals_cover_when_sites_differ():
    rng, site, covered = np.random.default_rng(0), np.arange(600) // 10, {"site": [], None: []}
    truth = np.array([1, 0.5, 1])
    for _ in range(200):
        shared = rng.normal(size=(4, 60))[:, site]
        x, z, selecting, own = (shared + rng.normal(size=(4, 600))) / np.sqrt(2)
        full = 1 + 0.5 * x + 2 * (0.6 * selecting + 0.8 * own)
        y = np.where(0.3 + 0.6 * x + 0.7 * z + selecting > 0, full, np.nan)
        data = pd.DataFrame({"y": y, "x": x, "z": z, "site": site})
        for cluster, hits in covered.items():
            lower, upper = numbers(make(data, cluster=cluster)).T[2:]
            hits.append((lower <= truth) & (truth <= upper))
    assert (np.sum(covered["site"], axis=0) >= stats.binom.ppf(0.001, 200, 0.95)).all()
    assert np.mean(covered[None]) < 0.85
