"""What explanations, tables and plots say agrees with the numbers, and cannot mislead."""

import lzma
import re
from dataclasses import replace
from decimal import Decimal
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from families import ARMS, FAMILIES, missing_outcome, on, people
from presentation import drawn

import bayes_sens as bs
from bayes_sens._core.terms import POSITIVE, REAL, UNIT, Estimand, Parameter
from bayes_sens._estimation.blocks import NormalEstimates, weak_variable
from bayes_sens._estimation.family import Family

NUMBER = r"(−?(?:∞|\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[+-]\d+)?))"
STATEMENTS = {
    r"\) at #, with a 95% confidence interval of # to #": ("ignorable", [0, 1, 2]),
    "runs from # to #": ("ignorance", [1, 2]),
    "stays at #": ("ignorance", [1]),
    "is at least #": ("ignorance", [1]),
    "is at most #": ("ignorance", [2]),
    r"\(# to # with sampling error": ("uncertainty", [1, 2]),
    "the bounds are # to #": ("worst_case", [1, 2]),
    "(?:mean|median) is #, with a 95% credible interval of # to #": ("posterior", [0, 1, 2]),
}


def quick(problem, priors):
    return problem.fit(priors, draws=500, chains=2, random_seed=1, progressbar=False)


def assert_written(text, exact, threshold):
    """The text is the value to its own digits, two at least, and on its side of the threshold."""
    text = text.replace("−", "-").replace(",", "").replace("∞", "inf")
    written = float(text)
    if np.isinf(exact) or written == 0:
        assert written == pytest.approx(exact, abs=1e-9)
        return
    digits = Decimal(text) if "." in text else Decimal(text).normalize()
    assert abs(written - exact) <= 0.5001 * 10.0 ** digits.as_tuple().exponent
    assert abs(written - exact) <= 0.05 * abs(exact)
    assert np.sign(written - threshold) == np.sign(exact - threshold)


def assert_agrees(fit, estimand, value):
    text, rows = fit.explain(estimand.name, value), fit.compare().loc[estimand.name]
    show = np.exp if estimand.ratio else float
    checked = set()
    for pattern, (method, columns) in STATEMENTS.items():
        if found := re.search(pattern.replace("#", NUMBER), text):
            checked.add(method)
            for written, column in zip(found.groups(), columns, strict=True):
                with np.errstate(over="ignore"):
                    assert_written(written, show(rows.loc[method].iloc[column]), show(value))
    assert {"ignorable", "posterior"} <= checked
    assert "ignorance" in checked or re.search("has no bound|no finite estimate", text)
    assert not re.search(r"\b(nan|inf|None|undefined)\b", text)


@on(FAMILIES)
@pytest.mark.filterwarnings("ignore::bayes_sens.SamplingWarning")
def test_every_number_in_an_explanation_is_the_tables(family):
    priors = {name: pm.Uniform.dist(*ends) for name, ends in family.ranges.items()}
    fit = family.problem.fit(priors, 200, 2, "direct", random_seed=1, progressbar=False)
    rng = np.random.default_rng(0)
    estimands = list(family.problem.estimands.values())
    for place in rng.permutation(len(estimands))[:3]:
        estimand = estimands[place]
        rows = fit.compare().loc[estimand.name].loc[["ignorable", "posterior"]]
        # A threshold just beside a printed number is the one that rounding would cross.
        for number in rng.choice(rows.to_numpy().ravel(), 2, replace=False):
            assert_agrees(fit, estimand, number * (1 + rng.choice([-1e-4, 1e-4])))


def test_a_wide_interval_keeps_both_its_ends():
    data = pd.DataFrame({"a": [1, 1, 0, 0], "y": [1, 0, 1, 0], "n": [12, 1, 8, 14]})
    problem = bs.HiddenConfounder("y ~ a", data, "a", "binomial", weights="n")
    fit = quick(problem, {"rho": 0.1, "rho_outcome": 0.1})
    assert_agrees(fit, problem.estimands["effect"], 0)


def test_a_median_is_called_one(monkeypatch):
    fit = quick(bs.Problem(Arms()), {"gap": pm.Normal.dist()})
    table = fit.compare()
    table.attrs["medians"] = ["difference"]
    table.loc[("difference", "posterior"), "estimate"] = 0.123
    monkeypatch.setattr(fit, "compare", lambda **_: table)
    assert "posterior median is 0.123," in fit.explain("difference")
    assert "posterior mean" in fit.explain("share")


def tipping(fit, *arguments):
    return fit.explain(*arguments).split("\n\n")[2]


def test_tipping_points_hold_the_others_at_their_nulls_however_the_prior_is_written():
    trial, by = bs.datasets.btheb(), {"treatment": ["TAU", "BtheB"]}
    problem = bs.MissingOutcome("bdi_8m ~ bdi_pre + treatment", trial, by=by)
    worse = dict.fromkeys(problem.parameters, bs.prior.between(0, 6))
    for priors in (worse, bs.prior.correlated(worse, 0.0)):
        text = tipping(quick(problem, priors))
        assert "holds the other parameters at their nulls" in text
        for name in problem.parameters:
            [tip] = re.findall(f"estimate to 0 at {name} = {NUMBER}", text)
            assert_written(tip, problem.tipping_point("difference", name)["estimate"], 0)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pm.Uniform.dist(0, 1), pm.Beta.dist(1, 1)),
        (pm.Uniform.dist(-0.6, 0), pm.Truncated.dist(pm.Uniform.dist(-1, 0), lower=-0.6)),
        (pm.HalfNormal.dist(0.2476), pm.TruncatedNormal.dist(0, 0.2476, lower=0)),
    ],
)
def test_a_needed_partner_is_held_at_one_value_however_its_prior_is_written(one, other):
    problem = FAMILIES["confounder, gaussian"].problem
    texts = [
        tipping(quick(problem, {"rho": pm.Normal.dist(0, 0.2), "rho_outcome": p}))
        for p in (one, other)
    ]
    first, second = (text.partition("With the parameters moving")[0] for text in texts)
    assert "Moving rho, with rho_outcome = " in first
    assert "prior's far end" in first
    assert first == second


def test_a_parameter_with_no_room_at_the_others_nulls_is_still_swept():
    family = FAMILIES["copas"]
    fit = quick(family.problem, {k: pm.Uniform.dist(*ends) for k, ends in family.ranges.items()})
    assert "with p_least_precise = 0.41" in bs.plot.sweep(fit, "p_most_precise").get_xlabel()
    assert "with" not in bs.plot.sweep(fit, "p_least_precise").get_xlabel()


@cache
def trial(levels, formula="y ~ arm"):
    rng = np.random.default_rng(0)
    arm = np.resize(list(levels), 60 * len(levels))
    y = np.where(rng.random(len(arm)) < 0.3, np.nan, rng.normal(size=len(arm)))
    data = pd.DataFrame({"arm": arm, "x": rng.normal(size=len(arm)), "y": y})
    return bs.MissingOutcome(formula, data, by={"arm": list(levels)})


@cache
def three_arms(formula="y ~ arm"):
    problem = trial("abc", formula)
    return quick(problem, dict.fromkeys(problem.parameters, pm.Normal.dist(-0.5, 0.25)))


def test_every_prior_that_was_given_is_named():
    problem = trial("abcde")
    priors = {name: pm.Normal.dist(0, k + 1) for k, name in enumerate(problem.parameters)}
    text = quick(problem, priors | {"delta_e": 2, "beta": pm.Normal.dist(0, 7)}).explain()
    for k, level in enumerate("abcd"):
        assert f"delta_{level} ~ Normal(0, {k + 1})" in text
    assert "delta_e = 2" in text
    assert "beta ~ Normal(0, 7)" in text
    assert "default" not in text
    fixed = dict.fromkeys(trial("abc").parameters, 0) | {"beta": pm.Normal.dist(0, 7)}
    assert "sampling error and the prior on beta" in quick(trial("abc"), fixed).explain()


def test_a_parameter_that_cannot_move_the_estimand_is_said_to_have_no_effect():
    text = tipping(three_arms(), "difference[c]", 1)
    assert text.startswith("delta_b has no effect on difference[c].")
    assert re.findall(r"Moving (\w+)", text) == ["delta_a", "delta_c"]
    for source in (three_arms(), trial("abc")):
        assert "no effect on mean[c]" in bs.plot.sweep(source, "delta_a", "mean[c]").get_xlabel()
        assert "no effect" not in bs.plot.sweep(source, "delta_c", "mean[c]").get_xlabel()
        assert "delta_a has no effect" in bs.plot.tipping_map(source, "mean[c]").get_xlabel()


class Arms(Family):
    """Risks in two arms, whose nonrespondents share one gap in log odds."""

    def __init__(self, shared_by=("arm",), control_events=True):
        self._control_events = control_events
        names, centre = ["control", "treated"], np.array([-1.0, 0.0])
        variables = tuple(weak_variable(k, c, 0.1, 400) for k, c in zip(names, centre, strict=True))
        gap = Parameter("gap", "the gap", 0.0, (-1, 1), "0", (-1, 1), shared_by=shared_by)
        other = replace(gap, name="other", meaning="another gap", shared_by=(), inert=True)
        super().__init__(
            title="Two arms",
            assumption="Nonrespondents are like respondents.",
            facts={},
            blocks=[NormalEstimates(variables, {}, centre, 0.1 * np.eye(2))],
            parameters=[gap, other],
            estimands=[
                Estimand("difference", "the risk difference", REAL, reference=0.0),
                Estimand("risk_ratio", "the risk ratio", POSITIVE, reference=1.0),
                Estimand("share", "the risk under treatment", UNIT),
                Estimand("observed", "the log odds among respondents", REAL, reference=0.0),
            ],
            rows=400,
        )

    def quantities(self, values):
        shift = 0.3 * values["gap"]
        control, treated = (1 / (1 + np.exp(-values[k] - shift)) for k in ("control", "treated"))
        return {
            "difference": treated - control,
            "risk_ratio": treated / control,
            "share": treated,
            "observed": values["control"] + 0 * shift,
        }

    def limits(self, point, level, interval):
        lower, upper = super().limits(point, level, interval)
        if not self._control_events:
            upper[..., 1] = np.inf
        return lower, upper


class NoEvents(Arms):
    """A risk ratio that is infinite, with a finite lower limit."""

    def estimates(self, eta):
        point = super().estimates(eta)
        point.estimate[:, 1] = np.inf
        return replace(point, extras={"_lower": 2 - 1.5 * eta["gap"]})

    def limits(self, point, level, interval):
        finite = replace(point, estimate=np.where(np.isinf(point.estimate), 1, point.estimate))
        lower, upper = super().limits(finite, level, interval)
        lower[..., 1] = point.extras["_lower"]
        upper[..., 1] = np.inf
        return lower, upper


GAPS = {"gap": pm.Uniform.dist(-1, 1), "other": pm.Uniform.dist(-1, 1)}


@pytest.mark.parametrize("estimand", ["difference", "risk_ratio"])
def test_a_shared_parameter_is_said_to_cancel_in_a_comparison(estimand):
    fit = quick(bs.Problem(Arms()), GAPS)
    labels = [
        plot(fit, estimand=estimand).get_xlabel() for plot in (bs.plot.sweep, bs.plot.tipping_map)
    ]
    for text in (tipping(fit, estimand), *labels):
        assert re.search("gap is shared by the levels of arm.*cancels.*by=", " ".join(text.split()))
        assert "does not tip" not in text
    assert (
        "shared" not in fit.explain("share", 0.1) + bs.plot.sweep(fit, "gap", "share").get_xlabel()
    )
    assert "does not tip" in tipping(quick(bs.Problem(Arms(shared_by=())), GAPS), estimand)


def test_an_estimand_that_nothing_moves_is_not_called_robust(tmp_path):
    fit = quick(bs.Problem(Arms()), GAPS)
    assert tipping(fit, "observed").startswith("gap and other have no effect on observed")
    assert "tip" not in fit.explain("observed")
    assert " moves." not in fit.report(tmp_path / "r.html", "observed").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::RuntimeWarning:bayes_sens")
@pytest.mark.parametrize("family", [Arms((), control_events=False), NoEvents(())])
def test_infinite_estimates_and_limits_are_written_and_drawn(family, tmp_path):
    problem = bs.Problem(family)
    fit = quick(problem, GAPS)
    value = 1.0 if isinstance(family, NoEvents) else 1.5
    assert_agrees(fit, problem.estimands["risk_ratio"], value)
    [tip] = re.findall(f"interval to {value:g} at gap = {NUMBER}", fit.explain("risk_ratio", value))
    lower = problem.estimate({"gap": float(tip.replace("−", "-"))}).loc["risk_ratio", "lower"]
    assert lower == pytest.approx(value, abs=2e-3)
    options = {"estimand": "risk_ratio", "value": value}
    ax = bs.plot.sweep(fit, **options)
    assert ax.get_yscale() == "log"
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(ax.get_ylim()[1])
    assert ">" in [line.get_marker() for line in bs.plot.compare(fit, **options).lines]
    legend = bs.plot.tipping_map(fit, **options).get_legend()
    assert f"95% interval includes {value:g}" in [text.get_text() for text in legend.get_texts()]
    assert (
        fit.report(tmp_path / "r.html", "risk_ratio", value).read_text("utf-8").count("<img") == 2
    )


def axes_of(ax):
    return [label.partition(":")[0] for label in (ax.get_xlabel(), ax.get_ylabel())]


def test_default_axes_are_the_parameters_that_move_the_estimand(tmp_path):
    fit = three_arms("y ~ arm + x")
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    for source in (fit.problem, fit, loaded):
        for level in "bc":
            ax = bs.plot.tipping_map(source, f"difference[{level}]")
            assert axes_of(ax) == ["delta_a", f"delta_{level}"]
            assert axes_of(bs.plot.sweep(source, estimand=f"mean[{level}]"))[0] == f"delta_{level}"
    plt.close("all")
    for name in fit.problem.estimands:
        ours, theirs = (drawn(bs.plot.tipping_map(source, name)) for source in (loaded, fit))
        assert ours[0] == theirs[0]
        np.testing.assert_array_equal(ours[1], theirs[1])
        assert loaded.explain(name, 0.5) == fit.explain(name, 0.5)
    page = loaded.report(tmp_path / "r.html", "difference[c]").read_text(encoding="utf-8")
    assert re.findall(r"<figcaption>[^<]* as (\w+) moves", page) == ["delta_a", "delta_c"]


def test_a_map_that_shares_its_points_with_many_still_finds_the_tipping_curve():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(720) < 0.3, np.nan, rng.random(720) < 0.4)
    data = pd.DataFrame({"arm": np.resize(list("abcdef"), 720), "y": y})
    problem = bs.MissingOutcome("y ~ arm", data, "binomial", by={"arm": list("abcdef")})
    ax = bs.plot.tipping_map(problem, "difference[f]", value=0.03)
    [curve] = [item for item in ax.collections if list(item.levels) == [0.03]]
    for a, f in curve.get_paths()[0].vertices[::10]:
        estimate = problem.estimate({"delta_a": a, "delta_f": f}).loc["difference[f]", "estimate"]
        assert estimate == pytest.approx(0.03, abs=5e-4)


def test_a_file_that_held_parameters_at_their_medians_answers_with_those(tmp_path):
    """The file is a three-arm trial under `between(-1, -0.2)`, saved by release 0.1.0."""
    packed = Path(__file__).parent / "data" / "format_1_three_arms.nc.xz"
    (tmp_path / "old.nc").write_bytes(lzma.decompress(packed.read_bytes()))
    fit = bs.load(tmp_path / "old.nc")
    text = fit.explain("difference[c]", 0.6)
    assert "Moving delta_c, with delta_a = −0.6 and delta_b = −0.6, brings" in text
    assert "estimate to 0.6 at delta_c = 1.93" in text
    assert "at their nulls" not in text
    ax = bs.plot.tipping_map(fit, "difference[c]")
    assert axes_of(ax) == ["delta_a", "delta_b"]
    assert "delta_b has no effect" in ax.get_xlabel()
    assert bs.plot.sweep(fit).has_data()
    assert bs.plot.joint_region(fit).has_data()


@cache
def logistic():
    problem = missing_outcome(people(binary=True, missing=True), family="binomial")
    return quick(problem, {f"delta_{arm}": pm.Normal.dist() for arm in ARMS})


def test_a_logistic_coefficient_is_shown_as_a_ratio_and_a_mean_is_not():
    fit = logistic()
    table = fit.compare()
    ratio = f"{np.exp(table.loc[('x', 'ignorable'), 'estimate']):.4f}"
    for shown in (table, table.loc["x"], table.reset_index(), fit.problem.estimate()):
        assert ratio in repr(shown)
    assert "ratio" not in repr(table.loc["mean"]).splitlines()[0]
    assert "shown as a ratio" in repr(fit)
    assert bs.plot.compare(fit, "x").get_xscale() == "log"
    assert bs.plot.sweep(fit, estimand="x").get_yscale() == "log"
    ax = bs.plot.working_region(fit.problem.local(), ["x", "mean"])
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")


@pytest.mark.parametrize(
    "call",
    [bs.Fit.explain, bs.plot.compare, bs.plot.sweep, bs.plot.tipping_map, bs.plot.prior_scale],
)
def test_a_threshold_on_the_wrong_scale_is_refused_by_every_call(call):
    with pytest.raises(bs.InputError, match="Give 0 for no effect"):
        call(logistic(), estimand="x", value=1)
    with pytest.raises(bs.InputError, match="Give 1 for no effect"):
        call(quick(bs.Problem(Arms()), GAPS), estimand="risk_ratio", value=0)
    assert not plt.get_fignums()
