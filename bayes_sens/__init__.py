"""Sensitivity analysis for incomplete data: explicit priors beside frequentist bounds."""

from importlib import import_module

from bayes_sens._errors import InputError, SamplingWarning

_HOMES = {
    "BRDTable": "_tables.brd",
    "IncompleteTable": "_tables.incomplete",
    "LocalMisspecification": "_local.family",
    "HiddenConfounder": "_regression.confounder",
    "MissingOutcome": "_regression.missing_outcome",
    "Heckman": "_regression.heckman",
    "MeasurementError": "_regression.measurement",
    "Censoring": "_survival.censoring",
    "MetaAnalysis": "meta._analysis",
    "e_value": "_regression.e_values",
    "Problem": "_engine.problem",
    "Fit": "_results.fit",
    "load": "_results.storage",
    "compare": "_results.comparison",
    "calibrate": "_calibration.run",
}


def __getattr__(name):
    if name in _HOMES:
        return getattr(import_module(f"bayes_sens.{_HOMES[name]}"), name)
    if name in {"datasets", "local", "meta", "plot", "prior"}:
        return import_module(f"bayes_sens.{name}")
    raise AttributeError(name)
