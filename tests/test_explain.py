import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import plebiscite, plebiscite_fit, publication_fit, shifted_mean
from scipy import stats

import bayes_sens as bs
from bayes_sens._core import progress
from bayes_sens._core.terms import Estimand
from bayes_sens._results.wording import Scale, brief, percent


def numbers(pattern, text):
    found = re.search(pattern.replace("#", r"(-?\d+(?:\.\d+)?)"), text.replace("−", "-"))
    assert found, text
    return [float(x) for x in found.groups()]


def test_the_plebiscite_is_explained_with_the_published_bounds():
    fit = plebiscite_fit()
    text = fit.explain(value=0.5)
    assert numbers("puts theta .* at #,", text) == [0.892]
    assert "runs from 0.694 to 0.905" in text
    posterior = fit.compare().loc["theta", "posterior"]
    stated = numbers("mean is #, with a 95% credible interval of # to #", text)
    np.testing.assert_allclose(stated, posterior, atol=5e-4)
    assert numbers("accounts for #%", text) == [round(100 * fit.ignorance().iloc[0, 2])]
    assert "above 0.5 is over 99%" in text
    assert "theta is above 0.5 does not tip" in text
    assert "Moving beta_k alone never brings" in fit.explain(value=0.7)
    assert "needs a threshold" in fit.explain()


def test_a_parameter_fixed_at_infinity_is_written_as_such():
    fit = plebiscite().fit({"alpha_k": pm.Normal.dist(0, 1), "beta_k": -np.inf}, random_seed=1)
    assert fit.priors["beta_k"] == "fixed at -inf"
    text = fit.explain(value=0.8)
    assert "beta_k = −∞" in text
    assert "50" not in text


def test_tipping_points_and_their_prior_probability_match_the_closed_form():
    fit, outcome = shifted_mean(), bs.datasets.btheb()["bdi_8m"]
    text = fit.explain("mean", 15)
    tip = (15 - outcome.mean()) / outcome.isna().mean()
    chance = r" \(prior probability of going that far: #%"
    stated, probability = numbers("estimate to 15 at delta = #" + chance, text)
    assert stated == pytest.approx(tip, abs=0.006)
    assert probability == pytest.approx(100 * stats.norm.sf(tip, 0, 5), abs=1)
    stated, _ = numbers("interval to 15 at delta = #" + chance, text)
    assert stated == pytest.approx(
        fit.problem.tipping_point("mean", "delta", 15).iloc[1], abs=0.006
    )
    assert "has no bound" in text


def test_the_joint_probability_of_tipping_matches_the_closed_form():
    data, arms = bs.datasets.btheb(), ["TAU", "BtheB"]
    problem = bs.MissingOutcome("bdi_8m ~ treatment", data, by={"treatment": arms})
    priors = bs.prior.correlated({f"delta_{arm}": pm.Normal.dist(0, 10) for arm in arms}, 0.5)
    text = problem.fit(priors, random_seed=1).explain()
    outcome = data.groupby("treatment")["bdi_8m"]
    a, b = 1 - outcome.count()[arms] / outcome.size()[arms]
    difference = outcome.mean()["BtheB"] - outcome.mean()["TAU"]
    expected = stats.norm.cdf(-abs(difference) / (10 * np.sqrt(a**2 + b**2 - a * b)))
    [stated] = numbers("estimate (?:it is|reaches or passes 0 is) #%", text)
    assert stated == pytest.approx(100 * expected, abs=3)


def test_a_ratio_is_explained_as_a_ratio_and_an_informed_parameter_as_such():
    text = publication_fit().explain()
    assert numbers("at #, with a 95% confidence interval", text) == [1.24]
    assert "effect is above 1 is" in text
    assert "only if the form is right" in text
    assert "would not remove" not in text


def test_a_parameter_without_effect_alone_is_moved_with_its_partner_set():
    problem = bs.HiddenConfounder("lwage ~ educ + exper", bs.datasets.mroz().dropna(), "educ")
    priors = {"rho": pm.Normal.dist(0, 0.3), "rho_outcome": pm.Uniform.dist(0, 0.6)}
    text = problem.fit(priors, random_seed=1).explain()
    held, tip = numbers("Moving rho, with rho_outcome = #,.*? estimate to 0 at rho = #", text)
    exact = problem.tipping_point("effect", "rho", at={"rho_outcome": held})["estimate"]
    assert tip == pytest.approx(exact, abs=6e-4)
    flat = problem.fit(priors | {"rho_outcome": 0}, random_seed=1).explain()
    assert "Moving rho" not in flat


def test_a_mean_that_may_not_exist_is_flagged():
    fit = shifted_mean().problem.fit({"delta": pm.Cauchy.dist(0, 5)}, random_seed=1)
    assert "tails are so heavy" in fit.explain()
    assert "tails" not in shifted_mean().explain()


def test_fixed_and_absent_parameters_are_explained():
    text = plebiscite(10).fit({"beta_k": 1.5}, random_seed=1).explain()
    assert "With beta_k = 1.5" in text
    assert "sampling error alone" in text
    assert "no sensitivity parameter" in plebiscite_fit(7).explain(value=0.5)


@pytest.mark.parametrize("options", [{"estimand": "thta"}, {"value": "half"}, {"level": 95}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(bs.InputError, match=next(iter(options))):
        plebiscite_fit().explain(**options)


def test_numbers_keep_the_digits_that_the_interval_supports():
    def scale(lower, upper, value=None, ratio=False):
        return Scale.of(Estimand("e", "", ratio=ratio), lower, upper, value)

    assert scale(0.877, 0.906)(0.89201) == "0.892"
    assert scale(4e5, 7e5)(531_234) == "530,000"
    assert [scale(-1, 1)(x) for x in (-0.001, 1e-17, np.nan)] == ["−0.0010", "0.0", "undefined"]
    assert scale(1e-9, 3e-9)(2.14e-9) == "2.1e-09"
    assert scale(0, 0.4, ratio=True).between(-np.inf, np.inf) == "0.00 to ∞"
    assert scale(15.9, 2107).between(15.9, 2107) == "16 to 2,100"
    assert scale(3.2, 2e14).between(3.2, 2e14) == "3.2 to 2.00e+14"
    assert scale(3.21, np.inf).between(3.21, np.inf) == "3.21 to ∞"
    assert scale(1.004, 5.1, 1).between(1.004, 5.1) == "1.004 to 5.1"
    assert scale(0.2, 1.2496, 1.25).between(0.2, 1.2496) == "0.20 to 1.2496"
    assert [brief(-0.12345), brief(123456), percent(0), percent(1)] == [
        "−0.123",
        "123,000",
        "under 1%",
        "over 99%",
    ]


def test_priors_are_compared_against_shared_bounds():
    fits = {"sceptic": plebiscite_fit(), "optimist": plebiscite_fit(sd=0.2)}
    table, bounds = bs.compare(fits), fits["sceptic"].problem.bounds()
    pd.testing.assert_frame_equal(table.loc[bounds.index], bounds)
    for label, fit in fits.items():
        assert table.loc["nu", f"posterior[{label}]"].tolist() == list(
            fit.compare().loc["nu", "posterior"]
        )
    with pytest.raises(bs.InputError, match="different problems"):
        bs.compare({"twelve": plebiscite_fit(), "ten": plebiscite_fit(10)})
    with pytest.raises(bs.InputError, match="by label"):
        bs.compare(list(fits.values()))


def test_only_long_work_shows_a_bar(capsys, monkeypatch):
    assert list(progress.progress(range(3), "Counting")) == [0, 1, 2]
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0)
    with progress.progress_shown(False):
        list(progress.progress(range(3), "Silent"))
    list(progress.progress(range(3), "Counting"))
    assert capsys.readouterr().err.strip().startswith("Counting")


def test_a_fit_without_a_progress_bar_is_silent_in_every_call(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "DELAY", 0)
    data = bs.datasets.btheb().assign(well=lambda d: (d.bdi_8m < 10).mask(d.bdi_8m.isna()))
    problem = bs.MissingOutcome("well ~ bdi_pre + treatment", data, "binomial")
    for shown in (False, True):
        fit = problem.fit(
            {"delta": pm.Normal.dist(0, 1)}, 20_000, 1, progressbar=shown, random_seed=1
        )
        fit.compare()
        fit.explain()
        fit.save(tmp_path / "fit.nc")
        assert bool(capsys.readouterr().err) == shown


def test_a_parameter_without_effect_is_said_to_have_none():
    problem = bs.HiddenConfounder("lwage ~ educ", bs.datasets.mroz().dropna(), "educ")
    fit = problem.fit({"rho": pm.Uniform.dist(0, 0.5), "rho_outcome": 0}, random_seed=1)
    assert "With rho_outcome = 0, rho has no effect." in fit.explain()
