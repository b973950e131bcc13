"""What a family supplies to the benchmark command."""

import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Peer:
    """Another tool doing the same job as one of our calls."""

    name: str
    size: int
    ours: Callable[[Any], Any]  # Takes the data; is timed whole.
    theirs: Callable[[Any], float]  # Takes the data; returns the seconds that the job took.


@dataclass(frozen=True)
class Case:
    name: str
    data: Callable[[int, int], Any]  # From a size and a seed.
    problem: Callable[[Any], Any]  # From the data.
    priors: Callable[[], dict]
    estimand: str
    sizes: tuple[int, int]  # Textbook and large, for timing every call.
    at: dict[str, float] = field(default_factory=dict)  # Held while the first parameter is swept.
    # A plain PyMC model of the same data, whose estimand is the variable "effect".
    by_hand: Callable[[Any], Any] | None = None
    by_hand_sizes: tuple[int, ...] = ()
    difference: str = ""  # How the plain model differs from ours.
    peers: tuple[Peer, ...] = ()


def seconds_in_r(script, data):
    """Run a script that reads the table named by its argument, and prints a time last."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.R")
        table = Path(folder, "data.csv")
        job.write_text(script)
        data.to_csv(table, index=False)
        return float(subprocess.check_output(["Rscript", job, table], text=True).split()[-1])
