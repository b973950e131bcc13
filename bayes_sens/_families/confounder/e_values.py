"""E-values (VanderWeele and Ding 2017)."""

import numpy as np
import pandas as pd

from bayes_sens._core.errors import InputError, check_choice, check_number

MEASURES = ("risk_ratio", "odds_ratio", "hazard_ratio")


def e_value(
    estimate: float,
    lower: float | None = None,
    upper: float | None = None,
    *,
    measure: str = "risk_ratio",
    rare: bool = False,
    value: float = 1.0,
) -> pd.Series:
    """Find the weakest confounder that could explain a ratio away.

    Parameters
    ----------
    estimate, lower, upper : float
        A ratio, not its log, and optionally its confidence limits.
    measure : {"risk_ratio", "odds_ratio", "hazard_ratio"}
        What kind of ratio it is.
    rare : bool
        Whether the outcome is rare (under about 15%), so that an odds or hazard ratio is close to
        the risk ratio. Otherwise it is converted to an approximate risk ratio.
    value : float
        The true ratio to be reached.

    Returns
    -------
    pandas.Series
        The risk ratio that a confounder needs with both treatment and outcome for the ``estimate``
        to reach ``value``, and for the ``interval`` to do so (NaN without the limits).
    """
    check_choice("measure", measure, MEASURES)
    given = {"lower": lower, "estimate": estimate, "upper": upper, "value": value}
    ratios = np.array([np.nan if v is None else check_number(k, v, 0) for k, v in given.items()])
    if (np.diff(ratios[:3]) < 0).any():
        raise InputError(f"The limits {lower} and {upper} must enclose the estimate, {estimate}.")
    if measure == "odds_ratio" and not rare:
        ratios = np.sqrt(ratios)
    elif measure == "hazard_ratio" and not rare:
        ratios = (1 - 0.5 ** np.sqrt(ratios)) / (1 - 0.5 ** np.sqrt(1 / ratios))
    low, centre, high = ratios[:3] / ratios[3]
    bias = np.maximum([centre, low] if centre >= 1 else [1 / centre, 1 / high], 1)
    name = "e_value"
    if measure != "risk_ratio":
        name += f" (rare={bool(rare)}: the outcome is taken as {'rare' if rare else 'common'})"
    return pd.Series(bias + np.sqrt(bias * (bias - 1)), ["estimate", "interval"], name=name)
