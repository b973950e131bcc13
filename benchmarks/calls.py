"""Every public call on one case, at several sizes."""

import inspect
import resource
import sys
import tempfile
import tracemalloc
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import bayes_sens as bs
from benchmarks.case import Case
from benchmarks.output import header, number, row
from benchmarks.worker import repeated, timed

SWEEP_POINTS = 50
REFUSED = "refused"


@dataclass
class Subject:
    """A case's data at one size, with arguments that suit them."""

    case: Case
    data: Any
    seed: int
    folder: Path

    def problem(self):
        return self.case.problem(self.data)

    def fitting(self):
        options = {"random_seed": self.seed, "progressbar": False}
        return partial(self.problem().fit, self.case.priors(), **options)

    def fit(self):
        return self.fitting()()

    @cached_property
    def example(self):
        return self.fit()

    @cached_property
    def swept(self):
        """The first parameter that varies, and values across its posterior."""
        for name, parameter in self.example.problem.parameters.items():
            ends = np.quantile(self.example.draws(name), [0.025, 0.975]).clip(*parameter.range)
            if name not in self.case.at and ends[0] < ends[1]:
                return name, np.linspace(*ends, SWEEP_POINTS)
        raise bs.InputError("No sensitivity parameter varies.")

    @cached_property
    def value(self):
        """The estimand's value of no effect or, without one, a value in its posterior's tail."""
        reference = self.example.problem.estimands[self.case.estimand].reference
        tail = float(self.example.draws(self.case.estimand).quantile(0.1))
        return tail if reference is None else reference

    def plotting(self, plot):
        names, fit = list(inspect.signature(plot).parameters), self.fit()
        source, options = fit, {"estimand": self.case.estimand} if "estimand" in names else {}
        if plot is bs.plot.sweep:
            options |= {"parameter": self.swept[0], "at": self.case.at}
        if names[0] == "problems":
            source = fit.problem
            if not isinstance(source, bs.IncompleteTable | bs.BRDTable):
                raise bs.InputError("This plot is for tables.")
        return lambda: np.ravel(plot(source, **options))[0].figure.canvas.draw()


# Each entry does the untimed preparation, and returns the call to time.
CALLS = {
    "construction": lambda s: s.problem,
    "estimate": lambda s: s.problem().estimate,
    "bounds": lambda s: s.problem().bounds,
    "sweep": lambda s: partial(s.problem().sweep, dict([s.swept]), at=s.case.at),
    "tipping_point": lambda s: partial(
        s.problem().tipping_point, s.case.estimand, s.swept[0], s.value, s.case.at
    ),
    "local": lambda s: s.problem().local,
    "model": lambda s: partial(s.problem().model, s.case.priors()),
    "fit": lambda s: s.fitting(),
    "idata": lambda s: partial(getattr, s.fit(), "idata"),
    "compare": lambda s: s.fit().compare,
    "ignorance": lambda s: s.fit().ignorance,
    "probability": lambda s: partial(s.fit().probability, s.case.estimand, above=s.value),
    "diagnose": lambda s: s.fit().diagnose,
    "add_log_likelihood": lambda s: s.fit().add_log_likelihood,
    "add_posterior_predictive": lambda s: s.fit().add_posterior_predictive,
    "explain": lambda s: s.fit().explain,
    "report": lambda s: partial(s.fit().report, s.folder / "report.html"),
    "save": lambda s: partial(s.fit().save, s.folder / "fit.nc"),
    "load": lambda s: partial(bs.load, s.example.save(s.folder / "fit.nc")),
}


def plots():
    """Return an entry like those of `CALLS` for each plot of a problem or a fit."""
    found = {name: getattr(bs.plot, name) for name in bs.plot.__all__}
    return {
        f"plot.{name}": partial(Subject.plotting, plot=plot)
        for name, plot in found.items()
        if next(iter(inspect.signature(plot).parameters)) in {"source", "fit", "problems"}
    }


def chosen_calls(only):
    """Return the calls that are named, or all; ``plot`` names every plot."""
    return {
        name: prepare
        for name, prepare in (CALLS | plots()).items()
        if not only or {name, name.partition(".")[0]} & set(only)
    }


def seconds(prepare, subject, repeats):
    try:
        return repeated(lambda: timed(prepare(subject))[0], repeats)
    except bs.InputError:
        return REFUSED
    finally:
        plt.close("all")


def megabytes(prepare, subject):
    """Run a call once more to trace its allocations, which would distort its timing."""
    call = prepare(subject)
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
        plt.close("all")


def time_calls(case, sizes, seed, repeats, only, trace_memory):
    """Print a case's table, and return how many calls failed."""
    grows = len(sizes) > 1 and sizes[-1] // 10 in sizes
    header("Call", *(f"{size:,}" for size in sizes), *["Growth at 10×"] * grows, "Peak MB")
    inapplicable, failures = [], 0
    with tempfile.TemporaryDirectory() as folder:
        first = Subject(case, case.data(case.sizes[0], seed + 1000), seed, Path(folder))
        subjects = [Subject(case, case.data(size, seed), seed, Path(folder)) for size in sizes]
        first.fit()  # A refusal here is the case's own fault, and stops the run.
        for name, prepare in chosen_calls(only).items():
            try:
                # The first use pays for imports, which the cold section counts.
                if seconds(prepare, first, 1) == REFUSED:
                    inapplicable.append(f"`{name}`")
                    continue
                times = [seconds(prepare, subject, repeats) for subject in subjects]
                traced = trace_memory and times[-1] != REFUSED
                memory = megabytes(prepare, subjects[-1]) if traced else None
            except Exception as error:
                failures += 1
                row(f"`{name}`", f"failed: {error!r:.150}", *[""] * (len(sizes) + grows))
                continue
            if grows:
                tenth = times[sizes.index(sizes[-1] // 10)]
                times.append(None if REFUSED in (tenth, times[-1]) else times[-1] / tenth)
            row(f"`{name}`", *map(number, times), number(memory))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    print(f"\nThe whole process peaked at {peak:,.0f} MB.")
    if inapplicable:
        print(f"Refused as not applying to this case: {', '.join(inapplicable)}.")
    return failures
