"""Sensitivity analysis for incomplete data: explicit priors beside frequentist bounds."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from bayes_sens import datasets, local, meta, prior
from bayes_sens._api.fit import Fit, load
from bayes_sens._api.problem import Problem
from bayes_sens._calibration.result import Calibration
from bayes_sens._calibration.run import calibrate
from bayes_sens._core.errors import ConvergenceError, InputError, SamplingWarning
from bayes_sens._data.survey import SurveyDesign
from bayes_sens._families.censoring.problem import Censoring
from bayes_sens._families.confounder.benchmarking import Benchmark
from bayes_sens._families.confounder.e_values import e_value
from bayes_sens._families.confounder.problem import HiddenConfounder
from bayes_sens._families.heckman.problem import Heckman
from bayes_sens._families.local.problem import LocalMisspecification
from bayes_sens._families.measurement.problem import MeasurementError
from bayes_sens._families.meta.problem import MetaAnalysis
from bayes_sens._families.missing_outcome.problem import MissingOutcome
from bayes_sens._families.own.problem import OwnModel
from bayes_sens._families.tables.brd import BRDTable
from bayes_sens._families.tables.incomplete import IncompleteTable
from bayes_sens._results.comparison import compare

if TYPE_CHECKING:
    from bayes_sens import plot

__version__ = version("bayes-sens")
__all__ = [
    "BRDTable",
    "Benchmark",
    "Calibration",
    "Censoring",
    "ConvergenceError",
    "Fit",
    "Heckman",
    "HiddenConfounder",
    "IncompleteTable",
    "InputError",
    "LocalMisspecification",
    "MeasurementError",
    "MetaAnalysis",
    "MissingOutcome",
    "OwnModel",
    "Problem",
    "SamplingWarning",
    "SurveyDesign",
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
