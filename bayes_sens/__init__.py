"""Sensitivity analysis for incomplete data: explicit priors beside frequentist bounds."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from bayes_sens import datasets, local, meta, prior
from bayes_sens._calibration.result import Calibration
from bayes_sens._calibration.run import calibrate
from bayes_sens._engine.problem import Problem
from bayes_sens._errors import InputError, SamplingWarning
from bayes_sens._local.family import LocalMisspecification
from bayes_sens._regression.benchmarking import Benchmark
from bayes_sens._regression.confounder import HiddenConfounder
from bayes_sens._regression.e_values import e_value
from bayes_sens._regression.heckman import Heckman
from bayes_sens._regression.measurement import MeasurementError
from bayes_sens._regression.missing_outcome import MissingOutcome
from bayes_sens._results.comparison import compare
from bayes_sens._results.fit import Fit
from bayes_sens._results.storage import load
from bayes_sens._survival.censoring import Censoring
from bayes_sens._tables.brd import BRDTable
from bayes_sens._tables.incomplete import IncompleteTable
from bayes_sens.meta._analysis import MetaAnalysis

if TYPE_CHECKING:
    from bayes_sens import plot

__version__ = version("bayes-sens")
__all__ = [
    "BRDTable",
    "Benchmark",
    "Calibration",
    "Censoring",
    "Fit",
    "Heckman",
    "HiddenConfounder",
    "IncompleteTable",
    "InputError",
    "LocalMisspecification",
    "MeasurementError",
    "MetaAnalysis",
    "MissingOutcome",
    "Problem",
    "SamplingWarning",
    "calibrate",
    "compare",
    "datasets",
    "e_value",
    "load",
    "local",
    "meta",
    "plot",
    "prior",
]


def __getattr__(name: str) -> Any:
    # Only those who plot wait for matplotlib to load.
    if name == "plot":
        return import_module("bayes_sens.plot")
    raise AttributeError(f"module 'bayes_sens' has no attribute {name!r}")
