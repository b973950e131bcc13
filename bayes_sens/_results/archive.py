"""What remains of a fit without its problem."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any, Self

import xarray as xr

from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import Outline
from bayes_sens._results.posterior import Posterior, finding_key

PACKAGES = ("bayes-sens", "pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy")


@cache
def _versions() -> dict[str, str]:
    return {"python": python_version()} | {name: version(name) for name in PACKAGES}


@dataclass(frozen=True)
class Record:
    """How a fit was made, as plain text and numbers."""

    outline: Outline
    priors: dict[str, str]
    sampler: str
    random_seed: int
    chains: int
    draws: int
    concerns: list[str]
    versions: dict[str, str]

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        """Describe a live posterior."""
        return cls(
            posterior.family.outline,
            posterior.priors.describe(),
            posterior.sample.sampler,
            posterior.seed,
            *posterior.shape,
            posterior.concerns,
            _versions(),
        )

    @property
    def sampling(self) -> dict[str, str]:
        """The sampler's run, for display."""
        return {
            "sampler": self.sampler,
            "draws": f"{self.draws:,} in each of {self.chains} chains",
            "random_seed": str(self.random_seed),
            "checks": " ".join(self.concerns) or "all passed",
        }


@dataclass(frozen=True)
class Archive:
    """A loaded fit's draws and findings. It answers as a posterior does, but computes nothing."""

    record: Record
    groups: xr.DataTree
    findings: dict[str, Any]
    progressbar: bool = True

    def tree(self) -> xr.DataTree:
        """Return the ArviZ groups."""
        return self.groups

    def finding(self, function: Callable[..., Any], **arguments: Any) -> Any:
        """Return a saved finding."""
        if (key := finding_key(function, arguments)) not in self.findings:
            given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            raise self.lacks(f"The result {function.__name__}({given})")
        return self.findings[key]

    def requests(self, function: Callable[..., Any]) -> list[dict[str, Any]]:
        """Return the arguments with which a finding was saved, in the order of asking."""
        keys = map(json.loads, self.findings)
        return [arguments for name, arguments in keys if name == function.__name__]

    def lacks(self, wanted: str) -> InputError:
        """Say that something needs the original problem."""
        return InputError(
            f"{wanted} is not in the file that this fit was loaded from. A file keeps the default "
            "results and any others asked for before saving, but not the problem. Fit again with "
            f"random_seed={self.record.random_seed} to get the same draws."
        )
