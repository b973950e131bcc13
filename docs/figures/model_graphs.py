"""Draw each family's complete-data model. It needs the package graphviz and the program dot."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import pymc as pm

import bayes_sens as bs
from benchmarks.complete_models import CASES

SENSITIVITY = "#f6c177"
ESTIMAND = "#9ccfd8"
UNOBSERVED = "#b5e0a5"
HIDDEN = {"full_table", "missing_outcome", "confounder", "event_time", "complete_estimate"}
HIDDEN |= {"true_covariate", "true_outcome", "true_effect", "unpublished"}
LAYOUT = {"dpi": "72", "ranksep": "0.8"}


def simulated(label):
    return CASES[label].make(np.random.default_rng(0)), CASES[label].priors


def examples():
    normal = pm.Normal.dist(0, 1)
    lung = bs.datasets.lung().assign(died=lambda data: data["status"] == 2)
    yield "tables", *simulated("table")
    yield (
        "missing_outcome",
        bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb()),
        {"delta": normal},
    )
    yield "heckman", *simulated("heckman, moments")
    yield "confounder", *simulated("confounder, gaussian")
    yield "censoring", bs.Censoring("time ~ age + sex", lung, "died", 365), {"eta": normal}
    yield "measurement", *simulated("noisy covariate, gaussian")
    yield "misclassification", *simulated("misclassified outcome")
    yield "meta", *simulated("meta, steps")
    yield "local", *simulated("local")


def main():
    for name, problem, priors in examples():
        model = problem.complete_model(priors)
        graph = pm.model_to_graphviz(model, graph_attr=LAYOUT)
        hidden = [k for k in model.named_vars if k in HIDDEN]
        colours = {e.variable: ESTIMAND for e in problem.estimands.values()}
        colours |= dict.fromkeys(problem.parameters, SENSITIVITY)
        for variable, colour in (colours | dict.fromkeys(hidden, UNOBSERVED)).items():
            graph.node(variable, style="filled", fillcolor=colour)
        Path(__file__).with_name(f"model_{name}.png").write_bytes(graph.pipe("png"))


if __name__ == "__main__":
    main()
