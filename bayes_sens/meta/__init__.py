"""Biases of a meta-analysis, to combine in `bayes_sens.MetaAnalysis`."""

from bayes_sens.meta._confounding import Confounding
from bayes_sens.meta._copas import Copas
from bayes_sens.meta._misclassification import Misclassification
from bayes_sens.meta._steps import StepSelection
from bayes_sens.meta._weight_function import WeightFunction, selection_bias

__all__ = [
    "Confounding",
    "Copas",
    "Misclassification",
    "StepSelection",
    "WeightFunction",
    "selection_bias",
]
