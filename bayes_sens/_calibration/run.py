"""Planning a calibration and spreading it over workers."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from bayes_sens._api.problem import Problem
from bayes_sens._calibration.replicate import FROM_PRIOR, Experiment
from bayes_sens._calibration.result import Calibration, summarise
from bayes_sens._core.errors import InputError, check_choice, check_count, check_size
from bayes_sens._core.progress import progress
from bayes_sens._inference import arguments
from bayes_sens._inference.bounds import region_over
from bayes_sens._inference.prior_set import Priors
from bayes_sens._numerics.search import Spans

BATCH = 25
MOST_REPLICATIONS = 1_000_000
MOST_ROWS = 10_000_000


def calibrate(
    problem: Problem,
    priors: Priors | None = None,
    ranges: Mapping[str, tuple[float, float] | float] | None = None,
    *,
    estimand: str | None = None,
    rows: int | Sequence[int] | None = None,
    replications: int = 1000,
    level: float = 0.95,
    interval: str = "auto",
    draws: int = 1000,
    sampler: str = "direct",
    n_jobs: int | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> Calibration:
    """Simulate from a problem, hide the data, refit, and see how often the truth is covered.

    The bounds are checked with the true sensitivity parameters inside ``ranges`` and at the two
    points that make an estimand least and greatest. With ``priors``, the posterior is checked too,
    by simulation-based calibration. Other parameters take their estimates as the truth, unless
    ``priors`` names them: then they are drawn as well.

    Parameters
    ----------
    problem : Problem
        The fitted model and covariates to simulate from.
    priors : mapping, optional
        As for `Problem.fit`.
    ranges : mapping, optional
        As for `Problem.bounds`. A parameter left out spans its prior's central interval or,
        without priors, its whole range.
    estimand : str, optional
        The estimand whose extremes place the truth. By default, the one that moves most.
    rows : int or sequence of int, optional
        The sample sizes to simulate (studies, for a meta-analysis). By default, the problem's.
    replications : int
        Simulated data sets for each size and truth.
    level, interval
        The nominal level, and ``"auto"`` or ``"wald"``.
    draws, sampler
        The length of each fit's one chain, and its sampler.
    n_jobs : int, optional
        Workers for joblib; -1 for all cores. Inside ``joblib.parallel_config(backend="dask")``
        the work runs on that cluster. The results do not depend on either.
    random_seed : int or numpy.random.Generator, optional
        Makes the results reproducible.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    Calibration
    """
    if not isinstance(problem, Problem):
        raise InputError(f"Give a problem, not a {type(problem).__name__}. A fit has fit.problem.")
    if np.isinf(problem._family.rows):
        raise InputError("A model of your own has no rows to simulate, so it cannot be calibrated.")
    arguments.check_interval(level, interval)
    check_choice("sampler", sampler, ("auto", "direct", "nuts"))
    check_count("draws", draws, least=10)
    check_size("replications", check_count("replications", replications), MOST_REPLICATIONS, "")
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and n_jobs < 0):
        check_count("n_jobs", n_jobs)
    given: Any = int(problem._family.rows) if rows is None else rows
    sizes = [check_count("rows", size, least=2) for size in np.ravel(given).tolist() or [given]]
    check_size("rows", max(sizes), MOST_ROWS, "Simulate smaller samples.")
    spans = _spans(problem, priors, ranges or {}, level)
    truths = _truths(problem, spans, estimand, level, interval)
    experiment = Experiment(problem._family, priors, spans, truths, level, interval, draws, sampler)

    cells = [(size, t) for size in sizes for t in [*truths, *[FROM_PRIOR] * (priors is not None)]]
    batches = []
    root = np.random.SeedSequence(arguments.seed(random_seed))
    for cell, seed in zip(cells, root.spawn(len(cells)), strict=True):
        seeds = seed.spawn(replications)
        batches += [(cell, seeds[start : start + BATCH]) for start in range(0, len(seeds), BATCH)]
    jobs = (delayed(experiment.run)(truth, size, seeds) for (size, truth), seeds in batches)
    finished: Any = Parallel(n_jobs=n_jobs, return_as="generator")(jobs)
    results: dict = {cell: [] for cell in cells}
    for (cell, _), outcomes in zip(
        progress(batches, "Simulating") if progressbar else batches, finished, strict=True
    ):
        results[cell] += outcomes
    calibration = summarise(results, list(problem.estimands), truths, level)
    if calibration.coverage.empty:
        reasons = " ".join(calibration.coverage.attrs["notes"][:1])
        raise InputError(f"No simulated data set gave a finite interval. {reasons}")
    return calibration


def _spans(problem: Problem, priors: Priors | None, ranges: Mapping, level: float) -> Spans:
    central = {}
    if priors is not None:
        central = problem._prior_set(priors).quantiles(np.array([1 - level, 1 + level]) / 2)
    stated = arguments.spans(problem.parameters, ranges)[0]
    return arguments.spans(problem.parameters, central | stated)[0]


def _truths(
    problem: Problem, spans: Spans, estimand: str | None, level: float, interval: str
) -> dict[str, dict[str, float]]:
    """Place the true parameters in the middle of their ranges, and at an estimand's extremes."""
    region = region_over(problem._family, spans, level, interval)
    if region.family is not problem._family:
        raise InputError(
            "The whole range of a parameter that the data restrict changes with each sample. Give "
            "ranges inside it, or make its unrestricted partner the sensitivity parameter."
        )
    names = list(problem.estimands)
    box = region.box
    bounded = np.isfinite(region.ignorance).all(0)
    if estimand is None:
        with np.errstate(all="ignore"):
            movement = np.nan_to_num(np.ptp(region.ignorance, axis=0) / region.se.max(0), posinf=0)
        moves = movement.max() > 1e-6 or bounded.all()
        estimand = names[int(movement.argmax() if moves else bounded.argmin())]
    check_choice("estimand", estimand, names)
    if not bounded[names.index(estimand)]:
        raise InputError(f"Over these ranges {estimand} is unbounded. Give priors or ranges.")
    least, greatest = region.extremes[:, names.index(estimand)]
    points = {"inside": (least + greatest) / 2}
    if box.free:
        points = {"least": least, **points, "greatest": greatest}
    return {
        label: {k: float(v[0]) for k, v in box.at(unit[None]).items() if not np.isnan(v[0])}
        for label, unit in points.items()
    }
