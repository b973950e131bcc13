from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from examples import plebiscite, plebiscite_fit, publication_fit, shifted_mean
from matplotlib.path import Path
from presentation import applicable_plots
from scipy import stats

import bayes_sens as bs
from bayes_sens._results.reader import Reader


def line(ax, label):
    [found] = [item for item in ax.lines if item.get_label().startswith(label)]
    return found.get_xydata()


def vertices(collection):
    return np.concatenate([path.vertices for path in collection.get_paths()])


def row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("make", [plebiscite_fit, publication_fit])
def test_labels_stay_inside_the_figure_and_apart(make):
    for plot in applicable_plots(make()):
        ax = plot(make())
        ax.figure.draw_without_rendering()
        parts = [ax.xaxis.label, ax.yaxis.label, ax.title, ax.get_legend(), ax.patch]
        parts += [text for text in ax.texts if hasattr(text, "xyann")]
        boxes = [part.get_window_extent().padded(-1) for part in parts if part is not None]
        boxes = [box for box in boxes if min(box.width, box.height) > 2]
        for box in boxes:
            assert ax.figure.bbox.count_contains(box.corners()) == 4, plot
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2)), plot


def test_plots_draw_on_the_axes_that_they_are_given():
    for plot in applicable_plots(plebiscite_fit()):
        ax = plt.subplots()[1]
        assert plot(plebiscite_fit(), ax=ax) is ax
        assert plt.get_fignums() == [ax.figure.number]
        plt.close()


def test_the_comparison_draws_the_table():
    fit = plebiscite_fit()
    for source in (fit, fit.compare()):
        ax = bs.plot.compare(source, "nu", methods=["ignorance", "posterior"])
        bars = [item.get_xdata() for item in ax.lines if len(item.get_xdata()) == 2]
        expected = fit.compare().loc["nu"].loc[["ignorance", "posterior"], ["lower", "upper"]]
        np.testing.assert_allclose(bars, expected)
    assert "Posterior" not in row_labels(bs.plot.compare(fit.problem))
    fits = {"wide": fit, "narrow": plebiscite_fit(sd=0.2)}
    for source in (fits, bs.compare(fits)):
        assert row_labels(bs.plot.compare(source))[-2:] == ["Posterior: wide", "Posterior: narrow"]


def test_unbounded_ends_are_arrows_and_ratios_are_ratios():
    ax = bs.plot.compare(shifted_mean(), methods=["ignorable", "ignorance"])
    assert [item.get_marker() for item in ax.lines if item.get_marker() in "<>"] == ["<", ">"]
    ax = bs.plot.compare(publication_fit())
    assert ax.get_xscale() == "log"
    assert ax.texts[0].get_text().startswith("1.24 (")


def test_the_sweep_draws_the_estimate_and_its_tipping_points():
    fit = plebiscite_fit(10)
    for source in (fit, fit.problem):
        ax = bs.plot.sweep(source, value=0.82, span=(-3, 4))
        x, y = line(ax, "Estimate reaches")[0]
        tips = fit.problem.tipping_point("theta", "beta_k", 0.82)
        np.testing.assert_allclose([x, line(ax, "Interval")[0, 0]], tips, rtol=1e-4)
        x, y = ax.lines[0].get_xydata().T
        exact = fit.problem.sweep({"beta_k": x})["estimate"].sel(estimand="theta")
        np.testing.assert_allclose(y, exact, atol=1e-5)


def test_the_map_draws_the_curve_on_which_the_estimate_tips():
    fit = plebiscite_fit()
    ax = bs.plot.tipping_map(fit, value=0.85)
    [curve] = [item for item in ax.collections if list(item.levels) == [0.85]]
    for alpha, beta in vertices(curve)[1:-1:10]:  # The ends round to just outside the range.
        estimate = fit.problem.estimate({"alpha_k": alpha, "beta_k": beta})["estimate"]["theta"]
        assert estimate == pytest.approx(0.85, abs=5e-4)


@pytest.mark.parametrize("model", [10, 12])
def test_the_joint_regions_project_onto_the_intervals(model):
    fit = plebiscite_fit(model)
    ax = bs.plot.joint_region(fit, ["theta", "nu"], marks={"plebiscite": (0.885, 0.065)})
    # An ellipse's shadow is the Wald interval whose critical value is the ellipse's radius.
    level = 2 * stats.norm.cdf(np.sqrt(stats.chi2.ppf(0.95, 2))) - 1
    bounds = fit.problem.bounds(level=level, interval="wald")
    for region, method in zip(ax.collections, ["uncertainty", "ignorance"], strict=True):
        expected = bounds.xs(method, level="method")[["lower", "upper"]]
        np.testing.assert_allclose(np.quantile(vertices(region), [0, 1], 0).T, expected, atol=5e-4)
    draws = ax.lines[0].get_xydata()
    inside = np.any([path.contains_points(draws) for path in ax.collections[0].get_paths()], 0)
    assert inside.mean() > 0.95
    np.testing.assert_array_equal(line(ax, "plebiscite"), [[0.885, 0.065]])


def test_the_region_of_ignorance_is_not_filled_in_to_its_convex_hull():
    corners = vertices(region := bs.plot.joint_region(plebiscite()).collections[1])
    assert not any(Path(p.vertices).contains_point((0.745, 0.1)) for p in region.get_paths())
    assert corners[:, 0].min() < 0.7


def test_two_estimands_that_coincide_give_a_line():
    region = bs.plot.joint_region(shifted_mean(), ["mean", "Intercept"]).collections[0]
    x, y = vertices(region).T
    np.testing.assert_allclose(x, y, rtol=1e-5)
    assert 0 < x.min() < x.max() < 25


def test_an_unbounded_region_is_limited_by_the_prior_or_refused():
    problem = bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb())
    with pytest.raises(bs.InputError, match="ranges="):
        bs.plot.joint_region(problem)
    ax = bs.plot.joint_region(problem.fit({"delta": pm.Normal.dist(0, 3)}, random_seed=1))
    assert "over the prior" in ax.get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize("scale", [0, 2])
@pytest.mark.parametrize("model", [10, 12])
def test_the_prior_scale_curve_agrees_with_refitting(model, scale):
    fit = plebiscite_fit(model, sd=0.5)
    prior = pm.Normal.dist(0, 0.5 * scale) if scale else 0
    draws = fit.problem.fit(dict.fromkeys(fit.problem.parameters, prior), random_seed=2).draws(
        "theta"
    )
    curve = Reader(fit).by_prior_scale()["values"].sel(scale=scale, estimand="theta")
    expected = [draws.mean(), *draws.quantile([0.025, 0.975])]
    # Four Monte Carlo errors of the difference between two such quantiles.
    np.testing.assert_allclose(curve, expected, atol=0.3 * float(draws.std()))


def test_the_implied_missing_mean_is_the_observed_mean_plus_the_prior():
    ax = bs.plot.implied(shifted_mean().problem, {"delta": bs.prior.between(0, 8)})
    observed = bs.datasets.btheb()["bdi_8m"].mean()
    np.testing.assert_allclose(line(ax, "Under")[:, 0], observed + np.array([0, 4, 8]), atol=0.5)
    assert line(ax, "At the null")[0, 0] == pytest.approx(observed)


def test_the_prior_density_is_the_stated_one():
    x, y = vertices(bs.plot.prior_posterior(shifted_mean()).collections[0]).T
    np.testing.assert_allclose(y[y > 0], stats.norm.pdf(x[y > 0], 0, 5), atol=0.004)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.plot.compare("fit"), "a problem or a fit"),
        (lambda: bs.plot.compare(plebiscite_fit(), methods=["bayes"]), "choose one of"),
        (lambda: bs.plot.sweep(plebiscite_fit(), "gamma"), "choose one of"),
        (lambda: bs.plot.sweep(plebiscite_fit(10), span=(0, np.inf)), "finite"),
        (lambda: bs.plot.sweep(plebiscite(7)), "no sensitivity parameter"),
        (lambda: bs.plot.tipping_map(plebiscite(10)), "two sensitivity parameters"),
        (lambda: bs.plot.joint_region(plebiscite(), ["nu", "nu"]), "two estimands"),
        (lambda: bs.plot.prior_scale(plebiscite()), "needs a fit"),
        (lambda: bs.plot.prior_scale(plebiscite_fit(), scales=[-1, 1]), "negative"),
        (lambda: bs.plot.implied(plebiscite()), "needs your prior"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why_and_opens_no_figure(call, message):
    with pytest.raises(bs.InputError, match=message):
        call()
    assert not plt.get_fignums()
