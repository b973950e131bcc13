"""A hidden confounder in linear and logistic regression."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import bayes_sens as bs
from benchmarks.case import Case, Peer

COVARIATES = [f"z{i}" for i in range(5)]
FORMULA = f"y ~ x + {' + '.join(COVARIATES)}"

PEER = """
import sys, time
import pandas as pd, sensemakr, statsmodels.formula.api as smf
data = pd.read_csv(sys.argv[1])
for _ in range(2):  # The second run is warm.
    start = time.perf_counter()
    model = smf.ols(sys.argv[2], data).fit()
    sensemakr.Sensemakr(model, "x", benchmark_covariates=["z0"], kd=[1, 2])
    seconds = time.perf_counter() - start
print(seconds)
"""


def simulate(rows, seed):
    """The true effect is 0.5; a hidden c drives both exposure and outcome."""
    rng = np.random.default_rng(seed)
    z = np.sqrt(0.7) * rng.normal(size=(rows, 5)) + np.sqrt(0.3) * rng.normal(size=(rows, 1))
    c = rng.normal(size=rows)
    x = z @ np.linspace(0.4, -0.2, 5) + 0.3 * c + np.sqrt(0.91) * rng.normal(size=rows)
    y = 1 + 0.5 * x + z @ np.linspace(-0.3, 0.5, 5) + 0.33 * c + rng.normal(size=rows)
    return pd.DataFrame(z, columns=COVARIATES).assign(x=x, y=y)


def simulate_binary(rows, seed):
    data = simulate(rows, seed)
    return data.assign(y=1 * (data["y"] > 1))


def priors():
    return {"rho": pm.Normal.dist(0.3, 0.15), "rho_outcome": pm.Normal.dist(0.3, 0.15)}


def by_hand(data):
    """The structural model, with the confounder integrated out."""
    x, z = data["x"].to_numpy(), np.column_stack([np.ones(len(data)), data[COVARIATES]])
    design = np.insert(z, 1, x, axis=1)
    with pm.Model() as model:
        beta, sigma = pm.Normal("beta", 0, 2.5, shape=7), pm.HalfNormal("sigma", 2.5)
        pm.Deterministic("effect", beta[1])
        rho, r = (pm.TruncatedNormal(name, 0.3, 0.15, lower=-1, upper=1) for name in ("rho", "r"))
        x_mean, x_sd = z @ pm.Normal("delta", 0, 2.5, shape=6), pm.HalfNormal("x_sd", 2.5)
        gamma = sigma * r / pt.sqrt((1 - r**2) * (1 - rho**2))
        pm.Normal("x", x_mean, x_sd, observed=x)
        mean = design @ beta + gamma * rho * (x - x_mean) / x_sd
        pm.Normal("y", mean, sigma / pt.sqrt(1 - r**2), observed=data["y"].to_numpy())
    return model


def logistic_by_hand(data):
    """The confounder's unexplained part is integrated out at five points."""
    x, z = data["x"].to_numpy(), np.column_stack([np.ones(len(data)), data[COVARIATES]])
    residual = x - z @ np.linalg.lstsq(z, x)[0]
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2.5, shape=7)
        pm.Deterministic("effect", beta[1])
        rho, r = (pm.TruncatedNormal(name, 0.3, 0.15, lower=-1, upper=1) for name in ("rho", "r"))
        sd = np.pi / np.sqrt(3) * r / pt.sqrt(1 - r**2)
        known = sd * rho / pt.sqrt(1 - rho**2) * residual / residual.std()
        index = np.insert(z, 1, x, axis=1) @ beta + known
        chance = pt.sigmoid(index[:, None] + sd * nodes) @ (weights / weights.sum())
        pm.Bernoulli("y", chance, observed=data["y"].to_numpy())
    return model


def our_summary(data):
    problem = bs.HiddenConfounder(FORMULA, data, "x")
    return problem.robustness_value(), problem.benchmark("z0", [1, 2])


def their_summary(data):
    """PySensemakr needs pandas 2, so it runs in an environment of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        data.to_csv(path, index=False)
        command = ["uv", "run", "--isolated", "--no-project", "--python", sys.executable]
        command += ["--with", "PySensemakr", "--with", "pandas<3", "python", "-c", PEER]
        output = subprocess.run([*command, path, FORMULA], stdout=subprocess.PIPE, check=True)
    return float(output.stdout.split()[-1])


CASES = [
    Case(
        "confounder",
        simulate,
        lambda data: bs.HiddenConfounder(FORMULA, data, "x"),
        priors,
        "effect",
        (1_000, 100_000),
        at={"rho_outcome": 0.3},
        by_hand=by_hand,
        by_hand_sizes=(1_000, 100_000),
        difference="The same likelihood, in structural parameters with unit-scale priors.",
        peers=tuple(Peer("PySensemakr", n, our_summary, their_summary) for n in (1_000, 100_000)),
    ),
    Case(
        "confounder-logistic",
        simulate_binary,
        lambda data: bs.HiddenConfounder(FORMULA, data, "x", family="binomial"),
        priors,
        "effect",
        (1_000, 100_000),
        at={"rho_outcome": 0.3},
        by_hand=logistic_by_hand,
        by_hand_sizes=(1_000,),
        difference="It takes the exposure's regression on the covariates as known.",
    ),
]
