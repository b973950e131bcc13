"""Molenberghs, Kenward and Goetghebeur (2001), against values recomputed from its counts."""

import numpy as np
import pymc as pm
import pytest
from contract import Contract, mcse
from scipy import optimize, stats
from surveys import FLUVOXAMINE, MISCOUNTED, PLEBISCITE, TWO, brd, ends, frame, incomplete

import bayes_sens as bs

# Log likelihood, theta and its standard error, nu and its standard error.
IDENTIFIED = {
    1: (-2495.294, 0.89196, 0.00731, 0.04237, 0.00511),
    2: (-2467.432, 0.88429, 0.00782, 0.04704, 0.00569),
    3: (-2463.102, 0.88136, 0.008, 0.04506, 0.00555),
    4: (-2467.432, 0.76511, 0.04668, 0.04704, 0.00569),
    5: (-2463.102, 0.84395, 0.01945, 0.11031, 0.02008),
    6: (-2431.058, 0.81848, 0.0155, 0.13716, 0.01575),
    7: (-2431.058, 0.76422, 0.0315, 0.04718, 0.00617),
    8: (-2431.058, 0.74137, 0.03604, 0.13716, 0.01575),
    9: (-2431.058, 0.86742, 0.00876, 0.0593, 0.00736),
}
IDENTIFIED_MISCOUNTED = {
    1: (-2503.056, 0.89111, 0.00733, 0.04374, 0.00517),
    2: (-2476.382, 0.8835, 0.00784, 0.04841, 0.00575),
    3: (-2471.589, 0.88058, 0.00801, 0.04669, 0.00563),
    4: (-2476.382, 0.77938, 0.0402, 0.04841, 0.00575),
    5: (-2471.589, 0.84777, 0.0174, 0.10628, 0.01786),
    6: (-2440.668, 0.8215, 0.01443, 0.13397, 0.01458),
    7: (-2440.668, 0.77347, 0.02788, 0.04946, 0.00628),
    8: (-2440.668, 0.75304, 0.03158, 0.13397, 0.01458),
    9: (-2440.668, 0.86643, 0.00878, 0.06107, 0.00741),
}
# The intervals of ignorance and of uncertainty.
OVERSPECIFIED = {
    10: {"theta": (0.7625, 0.89375, 0.74414, 0.90811), "nu": (0.04704, 0.06004, 0.03589, 0.07436)},
    11: {"theta": (0.76655, 0.88367, 0.74814, 0.89912), "nu": (0.03086, 0.1919, 0.02342, 0.20885)},
    12: {"theta": (0.69383, 0.9055, 0.67399, 0.91809), "nu": (0.03086, 0.1919, 0.02342, 0.20885)},
}
OVERSPECIFIED_MISCOUNTED = {
    10: {"theta": (0.76176, 0.89289, 0.74339, 0.90729), "nu": (0.04841, 0.06169, 0.03713, 0.07611)},
    11: {"theta": (0.76581, 0.88282, 0.74739, 0.8983), "nu": (0.03179, 0.19268, 0.02424, 0.20964)},
    12: {"theta": (0.69316, 0.90462, 0.67332, 0.91726), "nu": (0.03179, 0.19268, 0.02424, 0.20964)},
}
# Table 7 as observed; the worst case, ignorance and uncertainty for theta under model 10.
TABLE_8 = {
    "a": (
        [[200, 100, 300], [100, 200, 300], [300, 300, 600]],
        (0.08333, 0.58333, 0.16667, 0.41667, 0.14902, 0.44271),
    ),
    "b": (
        [[2000, 1000, 3000], [1000, 2000, 3000], [3000, 3000, 6000]],
        (0.08333, 0.58333, 0.16667, 0.41667, 0.16109, 0.4249),
    ),
    "c": (
        [[400, 200, 240], [200, 400, 240], [240, 240, 240]],
        (0.16667, 0.46667, 0.23333, 0.38333, 0.215, 0.40543),
    ),
    "d": (
        [[4000, 2000, 2400], [2000, 4000, 2400], [2400, 2400, 2400]],
        (0.16667, 0.46667, 0.23333, 0.38333, 0.22754, 0.39032),
    ),
    "e": (
        [[200, 64, 264], [146, 188, 123], [346, 533, 536]],
        (0.08333, 0.56083, 0.16667, 0.42902, 0.14837, 0.45528),
    ),
    "f": (
        [[2000, 640, 2640], [1460, 1880, 1230], [3460, 5330, 5360]],
        (0.08333, 0.56083, 0.16667, 0.42902, 0.16088, 0.43732),
    ),
    "g": (
        [[417, 154, 348], [281, 417, 134], [134, 348, 167]],
        (0.17375, 0.44417, 0.20711, 0.40234, 0.19012, 0.42334),
    ),
    "h": (
        [[4170, 1540, 3480], [2810, 4170, 1340], [1340, 3480, 1670]],
        (0.17375, 0.44417, 0.20711, 0.40234, 0.20174, 0.40898),
    ),
}
WIDE = pm.Normal.dist(0, 2)


class TestModel12(Contract):
    priors = dict(alpha_k=WIDE, beta_k=WIDE)
    fixed = dict(alpha_k=0.4, beta_k=-1.0)

    def make(self):
        return brd(PLEBISCITE, 12)


class TestModel4(Contract):
    nuts = "slow"
    priors = fixed = dict()

    def make(self):
        return brd(PLEBISCITE, 4)


@pytest.mark.parametrize(
    ("counts", "expected"), [(PLEBISCITE, IDENTIFIED), (MISCOUNTED, IDENTIFIED_MISCOUNTED)]
)
def test_identified_models(counts, expected):
    for model, (loglik, *values) in expected.items():
        result = brd(counts, model).estimate(interval="wald")
        assert result["loglik"].iloc[0] == pytest.approx(loglik, abs=6e-4)
        assert result[["estimate", "se"]].to_numpy().ravel() == pytest.approx(values, abs=6e-6)


def test_the_printed_table_3_comes_from_the_miscounted_table():
    table = brd(MISCOUNTED, 12).identified_models(interval="wald")
    printed = [-2503.06, -2476.38, -2471.59, -2476.38, -2471.59, *[-2440.67] * 4]
    assert table["loglik"].round(2).tolist() == printed
    printed = [0.891, 0.884, 0.881, 0.779, 0.848, 0.822, 0.774, 0.753, 0.866]
    assert table["theta"].to_numpy() == pytest.approx(printed, abs=6e-4)
    assert table["parameters"].tolist() == [6, 7, 7, 7, 7, 8, 8, 8, 8]


@pytest.mark.parametrize(
    ("counts", "expected"), [(PLEBISCITE, OVERSPECIFIED), (MISCOUNTED, OVERSPECIFIED_MISCOUNTED)]
)
def test_overspecified_models(counts, expected):
    for model, by_estimand in expected.items():
        bounds = brd(counts, model).bounds(interval="wald")
        for name, values in by_estimand.items():
            found = [*ends(bounds, name, "ignorance"), *ends(bounds, name, "uncertainty")]
            assert found == pytest.approx(values, abs=6e-6)


@pytest.mark.parametrize("name", TABLE_8)
def test_table_8(name):
    counts, expected = TABLE_8[name]
    bounds = brd(counts, 10).bounds(interval="wald")
    found = [ends(bounds, "theta", m) for m in ("worst_case", "ignorance", "uncertainty")]
    assert np.ravel(found) == pytest.approx(expected, abs=6e-6)


def test_set_e_under_the_identified_models_and_its_hidden_table():
    problem = brd(TABLE_8["e"][0], 9)
    table = problem.identified_models(interval="wald")
    printed = [0.317, 0.342, 0.321, 0.426, 0.167, 0.167, 0.426, 0.193, 0.333]
    assert table["theta"].to_numpy() == pytest.approx(printed, abs=6e-4)
    assert table["boundary"].any()
    # Table 7 was generated from BRD9 and rounded.
    hidden = [[200, 64, 146, 188], [200, 64, 54, 69], [200, 136, 146, 397], [200, 136, 54, 146]]
    np.testing.assert_allclose(problem.predicted().values.reshape(4, 4), hidden, atol=1)


@pytest.mark.parametrize(
    ("model", "sensitivity", "same"),
    [(10, None, 9), (10, ["beta_j"], 7), (11, None, 6), (12, ["beta_j", "alpha_k"], 8)],
)
def test_a_partition_at_zero_is_an_identified_model(model, sensitivity, same):
    problem = brd(PLEBISCITE, model, sensitivity=sensitivity)
    np.testing.assert_allclose(problem.predicted(), brd(PLEBISCITE, same).predicted(), rtol=1e-5)
    assert all(f"BRD{same}" in p.meaning for p in problem.parameters.values())


def test_the_data_restrict_alpha_k():
    problem = brd(PLEBISCITE, 11)
    assert problem.parameters["alpha_k"].range == pytest.approx((-0.98083, 1.93417), abs=6e-6)
    with pytest.raises(bs.InputError, match=r"-0\.98"):
        problem.estimate({"alpha_k": 2.5})
    with pytest.raises(bs.InputError, match=r"rule out.*-0\.98"):
        problem.fit({"alpha_k": pm.Normal.dist(8, 0.5)})
    swept = problem.sweep({"alpha_k": [-2, 0, 3]})["estimate"].sel(estimand="theta")
    assert np.isnan(swept).values.tolist() == [True, False, True]
    whole = problem.bounds({"alpha_k": (-9, 9)})
    np.testing.assert_allclose(whole, problem.bounds())


@pytest.mark.parametrize(
    ("model", "names", "theta", "nu", "allowed"),
    [
        (10, ["beta_k"], (0.8596, 0.7847, 0.8986), (0.0555, 0.0412, 0.0716), 1),
        (12, ["alpha_j", "beta_k"], (0.8546, 0.7794, 0.9046), (0.0645, 0.0286, 0.1404), 1),
        (12, ["alpha_k", "beta_k"], (0.8195, 0.7521, 0.8831), (0.1224, 0.0458, 0.1883), 0.518),
    ],
)
def test_reference_posteriors(model, names, theta, nu, allowed):
    problem = brd(PLEBISCITE, model, sensitivity=names)
    one_person = {"observed_probability": pm.Dirichlet.dist(np.full(9, 1 / 9))}
    fit = problem.fit(dict.fromkeys(names, WIDE) | one_person, draws=10_000, random_seed=1)
    for name, (mean, *limits) in {"theta": theta, "nu": nu}.items():
        draws = fit.draws(name).values
        # The reference has a Monte Carlo error of its own, under 0.0002.
        assert abs(draws.mean() - mean) < 4 * np.hypot(mcse(draws), 1e-4)
        for p, limit in zip((0.025, 0.975), limits, strict=True):
            error = np.hypot(mcse(draws, method="quantile", prob=p), 2e-4)
            assert abs(np.quantile(draws, p) - limit) < 4 * error
    assert fit.diagnose().loc[names[0], "prior_mass_allowed"] == pytest.approx(allowed, abs=0.008)


@pytest.mark.parametrize("model", range(1, 10))
def test_each_identified_model_has_a_posterior(model):
    fit = brd(PLEBISCITE, model).fit(random_seed=1, sampler="direct")
    _, theta, se, *_ = IDENTIFIED[model]
    assert abs(float(fit.draws("theta").median()) - theta) < 0.6 * se


@pytest.mark.parametrize("model", [6, 8])
def test_a_boundary_posterior_is_drawn_directly(model):
    fit = brd(FLUVOXAMINE, model).fit(random_seed=1, sampler="direct")
    assert fit.diagnose()["ess_bulk"].min() > 800


def natural_fit(counts, model, theta=None):
    """Maximise the paper's own parameterisation, with nonnegative odds, by a general optimiser."""
    counts = np.array(counts, dtype=float)
    alpha_by = {3: "k", 5: "j", 6: "j", 7: "k", 8: "j", 9: "k"}.get(model)
    beta_by = {2: "j", 4: "k", 6: "j", 7: "k", 8: "k", 9: "j"}.get(model)

    def tables(x):
        m, gamma = x[:4].reshape(2, 2), x[8]
        alpha, beta = (
            {"j": odds[:, None], "k": odds[None], None: odds[0]}[by]
            for odds, by in ((x[4:6], alpha_by), (x[6:8], beta_by))
        )
        full = np.array([m, m * beta, m * alpha, m * alpha * beta * gamma])
        return full / full.sum()

    def loss(x):
        full = tables(x)
        seen = np.block([[full[0], full[1].sum(1)[:, None]], [full[2].sum(0), full[3].sum()]])
        return -(counts * np.log(seen + 1e-300)).sum() / counts.sum()

    held = (
        [] if theta is None else {"type": "eq", "fun": lambda x: tables(x)[:, 0, 0].sum() - theta}
    )
    rng = np.random.default_rng(0)
    fits = [
        optimize.minimize(
            loss,
            rng.uniform(0.1, 1, 9),
            bounds=[(1e-9, 500)] * 9,
            constraints=held,
            method="SLSQP",
            options={"ftol": 1e-13, "maxiter": 500},
        )
        for _ in range(6)
    ]
    return -min(fit.fun for fit in fits if fit.success) * counts.sum()


@pytest.mark.parametrize("model", range(1, 10))
def test_fluvoxamine_maxima_match_a_general_optimiser(model):
    statistics = brd(FLUVOXAMINE, model).fit_statistics()
    assert statistics["loglik"] == pytest.approx(natural_fit(FLUVOXAMINE, model), abs=1e-3)


@pytest.mark.parametrize("interval", ["auto", "wald"])
def test_a_boundary_fit_is_flagged_and_gets_a_profile_interval(interval):
    counts = [[40, 10, 2], [10, 40, 18], [6, 5, 3]]
    problem = brd(counts, 4)
    result = problem.estimate(interval=interval)
    assert result["boundary"].all()
    assert "boundary" in repr(result)
    assert (problem.predicted() >= 0).all()
    for end in ("lower", "upper"):
        drop = result["loglik"].iloc[0] - natural_fit(counts, 4, theta=result.loc["theta", end])
        assert 2 * drop == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)


@pytest.mark.parametrize("model", range(1, 13))
@pytest.mark.parametrize(
    "counts",
    [
        [[40, 10, 2], [10, 40, 18], [0, 0, 0]],
        [[40, 10, 0], [10, 40, 0], [0, 0, 0]],
        [[40, 0, 5], [10, 40, 8], [3, 9, 0]],
        [[40, 10, 0], [10, 40, 0], [0, 0, 7]],
        FLUVOXAMINE,
    ],
)
def test_empty_patterns_and_cells_give_results_inside_the_worst_case(counts, model):
    problem = brd(counts, model)
    bounds = problem.bounds()
    assert np.isfinite(bounds[["lower", "upper"]]).all(axis=None)
    if model > 9 or problem.fit_statistics()["deviance"] < 1e-6:
        worst, found = ends(bounds, "theta", "worst_case"), ends(bounds, "theta", "ignorance")
        assert worst[0] - 1e-6 <= found[0] <= found[1] <= worst[1] + 1e-6


def test_the_ignorable_row_is_the_mar_fit():
    expected = incomplete(PLEBISCITE).estimate().loc["theta", ["estimate", "lower", "upper"]]
    for model in (4, 10):
        row = brd(PLEBISCITE, model).bounds().loc[("theta", "ignorable")]
        np.testing.assert_allclose(row, expected)


def test_refusals():
    with pytest.raises(bs.InputError, match="model is 13"):
        brd(PLEBISCITE, 13)
    with pytest.raises(bs.InputError, match="one of beta_k or beta_j"):
        brd(PLEBISCITE, 10, sensitivity=["alpha_j"])
    with pytest.raises(bs.InputError, match="Nobody answered both"):
        brd([[0, 0, 4], [0, 0, 5], [3, 2, 1]], 12)
    with pytest.raises(bs.InputError, match="IncompleteTable"):
        variables = TWO | {"attendance": ["yes", "no", "maybe"]}
        bs.BRDTable(frame(PLEBISCITE), variables, {"p": {"attendance": "no"}}, counts="count")


def test_number_line_places_every_model():
    ax = bs.plot.number_line([incomplete(PLEBISCITE), brd(PLEBISCITE, 12)], "theta", {"$x$": 0.885})
    labels = [label.get_text() for label in ax.get_yticklabels()]
    points = dict(zip(labels, ax.lines[0].get_xdata(), strict=False))
    assert points["BRD8"] == pytest.approx(IDENTIFIED[8][1], abs=1e-5)
    assert labels[-1] == "Model 12"


@pytest.mark.parametrize(
    "counts", [[[300, 100, 90], [80, 200, 140], [0, 0, 250]], [[30, 10, 0], [8, 20, 0], [0, 0, 25]]]
)
def test_bounds_hold_a_sweep_when_nobody_withheld_the_first_answer_alone(counts):
    problem = brd(counts, 11, {"p": {"independence": "yes"}})
    swept = problem.sweep({"alpha_k": [-np.inf, -1, 0, 1, np.inf]})["estimate"]
    bounds = problem.bounds()
    np.testing.assert_allclose(ends(bounds, "p", "ignorance"), [swept.min(), swept.max()])
    assert any("nothing determines alpha_j" in note for note in bounds.attrs["notes"])


@pytest.mark.parametrize("counts", [[[300, 100, 40], [120, 80, 60], [20, 45, 20]], FLUVOXAMINE])
def test_a_fit_is_explained_and_saved_when_the_data_rule_out_a_null(counts, tmp_path):
    problem = brd(counts, 12)
    low, high = problem.parameters["alpha_k"].range
    assert not low <= 0 <= high
    fit = problem.fit(dict.fromkeys(problem.parameters, pm.Normal.dist(0, 2)), random_seed=1)
    text = fit.explain("theta", float(fit.draws("theta").mean()))
    assert "with alpha_k =" in text
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert loaded.explain("theta", float(fit.draws("theta").mean())) == text
    with pytest.raises(bs.InputError, match="alpha_k is left at its null"):
        problem.estimate()
