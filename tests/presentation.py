"""What every family's fits can say and show. The class needs the fixtures `problem` and `fit`."""

from html import escape
from itertools import islice

import arviz as az
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_sens as bs
from bayes_sens._results.reader import Reader


def applicable_plots(fit):
    reader = Reader(fit)
    applies = {
        "compare": True,
        "ignorance": True,
        "sweep": reader.movable,
        "implied": reader.movable,
        "tipping_map": len(reader.movable) > 1,
        "joint_region": len(reader.outline.estimands) > 1,
        "prior_posterior": reader.varying,
        "prior_scale": reader.varying,
    }
    return [getattr(bs.plot, name) for name, condition in applies.items() if condition]


def drawn(ax):
    """Return the text and the coordinates on a plot."""
    paths = [path.vertices for item in ax.collections for path in item.get_paths()]
    points = np.concatenate([np.empty((0, 2)), *(line.get_xydata() for line in ax.lines), *paths])
    texts = [ax.get_xlabel(), ax.get_ylabel(), *(text.get_text() for text in ax.texts)]
    return texts, np.append(points, [bar.get_width() for bar in ax.patches])


class Presentation:
    nuts = True
    """Whether to compare the direct sampler with NUTS, or "slow" to mark that test so."""

    def test_displays_show_the_problem_and_every_prior(self, problem, fit):
        outline = problem._family.outline
        for shown in (problem, fit):
            text, page = " ".join(repr(shown).split()), shown._repr_html_()
            assert outline.title in text
            for name in [*outline.facts, *outline.parameters, *list(outline.estimands)[:30]]:
                assert name in text
                assert escape(name) in page
        assert all(escape(prior) in fit._repr_html_() for prior in fit.priors.values())

    def test_explanations_are_whole_sentences(self, problem, fit):
        for name in list(problem.estimands)[:4]:
            text = fit.explain(name, float(fit.draws(name).quantile(0.01)))
            assert text.startswith(f"The usual analysis puts {name} (")
            assert "credible interval" in text
            assert not {"nan", "inf", "None", "nan%"} & {
                word.strip(".,()") for word in text.split()
            }

    def test_tabulated_curves_agree_with_estimates(self, problem, fit):
        reader = Reader(fit)
        estimand = reader.estimand(None)
        for name in reader.varying[:2]:
            held = reader.held_along(name)
            x = np.linspace(*reader.central(name, 0.5), 5)
            exact = problem.sweep({name: x}, at=held).sel(estimand=estimand.name)
            error = reader.curves(estimand, name, held)(x)[0] - exact["estimate"].values
            assert np.nanmedian(np.abs(error) / exact["se"].values) < 0.02

    def test_a_loaded_fit_answers_as_the_original(self, fit, tmp_path):
        settings = dict(mpl.rcParams)
        loaded = bs.load(fit.save(tmp_path / "fit.nc"))
        for method in ("compare", "ignorance", "diagnose"):
            pd.testing.assert_frame_equal(getattr(loaded, method)(), getattr(fit, method)())
        for group in fit.idata.children:
            xr.testing.assert_equal(loaded.idata[group].to_dataset(), fit.idata[group].to_dataset())
        assert (repr(loaded), loaded.explain()) == (repr(fit), fit.explain())
        for plot in applicable_plots(fit):
            (texts, points), (own_texts, own_points) = drawn(plot(loaded)), drawn(plot(fit))
            assert texts == own_texts
            assert np.isfinite(points).any()
            np.testing.assert_allclose(points, own_points)
        page = loaded.report(tmp_path / "report.html").read_text(encoding="utf-8")
        assert fit.explain()._repr_html_() in page
        assert "data:image/svg+xml;base64," in page
        assert dict(mpl.rcParams) == settings

    @pytest.mark.parametrize("plot", [az.plot_rank, az.plot_ess, az.plot_pair, az.plot_forest])
    def test_arviz_plots_an_estimand_beside_another_variable(self, fit, plot):
        if not self.nuts:
            pytest.skip("another case of this family has the same variables")
        varying = (name for name, v in fit.idata["posterior"].data_vars.items() if np.ptp(v.values))
        posterior = fit.idata["posterior"].to_dataset()[list(islice(varying, 2))]
        few = posterior.head(dict.fromkeys(posterior.dims, 1) | {"chain": 2, "draw": 1000})
        figure = plot(xr.DataTree.from_dict({"posterior": few})).viz["figure"].item()
        assert any(ax.has_data() for ax in figure.axes)

    @pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
    def test_loo_and_predictive_checks_work_where_there_are_observations(self, problem, fit):
        first = {name: v[:1] for name, v in fit._posterior.values.items()}
        if all(b.pointwise(first) == {} or not b.observed() for b in problem._family.blocks):
            for add in (fit.add_log_likelihood, fit.add_posterior_predictive):
                with pytest.raises(bs.InputError, match="separate observations"):
                    add()
            return
        fit.add_log_likelihood()
        idata = fit.add_posterior_predictive()
        for name in idata["log_likelihood"].data_vars:
            assert np.isfinite(az.loo(idata, var_name=name).elpd)
        for name, replicates in idata["posterior_predictive"].data_vars.items():
            observed = idata["observed_data"][name]
            assert replicates.dims == ("chain", "draw", *observed.dims)
            # The data's average is not far out among the replicates' averages.
            averages = replicates.mean(observed.dims).values
            assert abs(float(observed.mean()) - averages.mean()) <= 5 * averages.std() + 1e-9
