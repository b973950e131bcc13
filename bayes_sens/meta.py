"""Biases of a meta-analysis, to combine in `bayes_sens.MetaAnalysis`."""

from bayes_sens._families.meta.confounding import Confounding
from bayes_sens._families.meta.copas import Copas
from bayes_sens._families.meta.misclassification import Misclassification
from bayes_sens._families.meta.steps import StepSelection
from bayes_sens._families.meta.weight_function import WeightFunction, selection_bias

__all__ = [
    "Confounding",
    "Copas",
    "Misclassification",
    "StepSelection",
    "WeightFunction",
    "selection_bias",
]
