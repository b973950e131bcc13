"""The ``bayes-sens`` command, which runs a bundled case study."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pymc as pm

import bayes_sens as bs
from bayes_sens._demo import passive_smoking


def plebiscite() -> tuple[bs.Problem, dict]:
    """Return the Slovenian survey under model 12, and wide priors."""
    problem = bs.BRDTable(
        bs.datasets.plebiscite(),
        variables={"attendance": ["yes", "no"], "independence": ["yes", "no"]},
        estimands={
            "theta": {"attendance": "yes", "independence": "yes"},
            "nu": {"attendance": "no"},
        },
        counts="count",
        model=12,
    )
    return problem, {"alpha_k": pm.Normal.dist(0, 2), "beta_k": pm.Normal.dist(0, 2)}


# Each study, and the value of its first estimand at which the conclusion would change.
STUDIES = {"plebiscite": (plebiscite, 0.5), "passive-smoking": (passive_smoking, None)}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="bayes-sens", description=bs.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    demo = commands.add_parser("demo", help="analyse a bundled study and draw the comparison")
    demo.add_argument("study", nargs="?", choices=STUDIES, default="plebiscite")
    demo.add_argument("--output", type=Path, help="the figure's path (default: <study>.png)")
    options = parser.parse_args(arguments)
    output = options.output or Path(f"{options.study}.png")
    if not output.parent.is_dir():
        parser.error(f"the folder {output.parent} does not exist")

    study, value = STUDIES[options.study]
    problem, priors = study()
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare(), repr(fit.explain(value=value)), sep="\n\n")
    figure: Any = bs.plot.compare(fit).figure
    figure.savefig(output, dpi=150)
    plt.close(figure)
    print(f"\nWrote {output}")
