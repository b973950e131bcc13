"""Saved fits and reports.

`data/format_1.nc` is a fit of model 10 to the plebiscite, with Normal(0, 2) on beta_k, two chains
of 100 draws and seed 1. Later releases must go on reading it: never write it again.
"""

import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from examples import SHARES, plebiscite, plebiscite_fit, shifted_mean
from presentation import applicable_plots
from scipy import stats

import bayes_sens as bs

FIXTURE = Path(__file__).parent / "data" / "format_1.nc"


def test_a_file_of_format_1_still_loads(tmp_path):
    fit = bs.load(FIXTURE)
    bounds = fit.compare().loc["theta", "ignorance"][["lower", "upper"]]
    np.testing.assert_allclose(bounds, [0.762, 0.894], atol=5e-4)
    assert (fit.sampler, fit.random_seed, fit.priors["beta_k"]) == ("direct", 1, "Normal(0, 2)")
    assert "estimate to 0.85 at beta_k = 1.11" in fit.explain(value=0.85)
    assert fit.probability("theta", above=0.5).tolist() == [1, 1, 1]
    assert all(plot(fit).has_data() for plot in applicable_plots(fit))
    assert bs.load(fit.save(tmp_path / "again.nc")).explain() == fit.explain()


def test_a_new_process_explains_and_reports_as_the_original(tmp_path):
    fit = plebiscite_fit()
    fit.save(tmp_path / "fit.nc")
    code = "import bayes_sens as bs; bs.load('fit.nc').report('loaded.html', 'nu', 0.11)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    original = fit.report(tmp_path / "original.html", "nu", 0.11)
    assert (tmp_path / "loaded.html").read_bytes() == original.read_bytes()
    assert not plt.get_fignums()


def test_arviz_opens_the_file():
    with az.from_netcdf(FIXTURE) as tree:
        expected = float(bs.load(FIXTURE).draws("theta").mean())
        assert az.summary(tree).loc["theta", "mean"] == pytest.approx(expected)


def test_a_loaded_fit_keeps_what_was_asked_for_and_says_what_it_lacks(tmp_path):
    fit = plebiscite(10).fit({"beta_k": pm.Normal.dist()}, draws=50, random_seed=7)
    asked = fit.compare(0.8)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert loaded.compare(0.8).equals(asked)
    assert len(bs.compare({"loaded": loaded, "live": plebiscite_fit(10)})) > len(asked)
    lacking = [lambda: loaded.compare(0.9), lambda: loaded.model, loaded.add_log_likelihood]
    for call in lacking:
        with pytest.raises(bs.InputError, match=r"not in the file.*random_seed=7"):
            call()


def test_a_failed_save_leaves_the_old_file(tmp_path):
    fit, path = bs.load(FIXTURE), tmp_path / "fit.nc"
    path.write_bytes(b"the old file")
    fit.idata["prior"].attrs["unwritable"] = {"a": None}
    with pytest.raises(TypeError):
        fit.save(path)
    with pytest.raises(bs.InputError, match="choose one of"):
        fit.report(path, "no such estimand")
    assert path.read_bytes() == b"the old file"
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(bs.InputError, match="folder that exists"):
        fit.save(tmp_path / "absent" / "fit.nc")


def test_other_files_are_refused(tmp_path):
    path, tree = tmp_path / "other.nc", xr.load_datatree(FIXTURE)
    for content in (
        b"text",
        FIXTURE.read_bytes()[:5000],
        tree.drop_nodes("bayes_sens").to_netcdf(),
    ):
        path.write_bytes(content)
        with pytest.raises(bs.InputError, match="not a fit"):
            bs.load(path)
    tree["bayes_sens"].attrs["format_version"] = 2
    tree.to_netcdf(path)
    with pytest.raises(bs.InputError, match="format version 2"):
        bs.load(path)
    with pytest.raises(FileNotFoundError):
        bs.load(tmp_path / "absent.nc")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in {"src", "href"}]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_report_stands_alone(tmp_path):
    names = ['<script>"é"</script>', r"$\notmath{x$ & a/b"]
    problem = plebiscite(10, dict(zip(names, SHARES.values(), strict=True)))
    fit = problem.fit({"beta_k": pm.Normal.dist()}, draws=100, random_seed=12345)
    fit = bs.load(fit.save(tmp_path / "fit.nc"))
    report = fit.report(tmp_path / "report.html").read_text(encoding="utf-8")
    shown = [problem, fit, fit.compare(), fit.explain()]
    for page in map(Page, [report, *(item._repr_html_() for item in shown)]):
        assert "script" not in page.tags
        assert names[0] in page.text
        assert all(link.startswith("data:") for link in page.links)
    pictures = [
        ElementTree.fromstring(b64decode(link.split(",")[1])) for link in Page(report).links
    ]
    assert names[0] in "".join(pictures[0].itertext())
    assert not any(part.tag.endswith("script") for picture in pictures for part in picture.iter())
    assert all(
        word in Page(report).text for word in ("12345", pm.__version__, "r_hat", "(default)")
    )
    for ax in (bs.plot.compare(fit, names[1]), bs.plot.joint_region(fit), bs.plot.ignorance(fit)):
        ax.figure.draw_without_rendering()


def test_the_log_likelihood_and_the_replicates_are_those_of_the_model():
    fit, outcome = shifted_mean(), bs.datasets.btheb()["bdi_8m"].dropna().to_numpy()
    fit.add_log_likelihood()
    idata = fit.add_posterior_predictive()
    mean = idata["posterior"]["beta"].values
    sd = np.exp(idata["posterior"]["log_sigma"].values)[..., None]
    expected = stats.norm.logpdf(outcome, mean, sd)
    np.testing.assert_allclose(idata["log_likelihood"]["outcome"], expected)
    scores = (idata["posterior_predictive"]["outcome"].values - mean) / sd
    assert stats.kstest(scores.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "plot", ["plot_rank", "plot_ess", "plot_pair", "plot_forest", "plot_ppc_dist"]
)
def test_arviz_plots_take_the_groups(plot):
    idata = shifted_mean().add_posterior_predictive()
    options = {} if plot == "plot_ppc_dist" else {"var_names": ["mean", "delta"]}
    assert getattr(az, plot)(idata, **options).viz["figure"].item().axes
