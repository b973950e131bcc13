"""The names that docstring examples take for granted."""

import numpy as np
import pymc as pm
import pytest

import bayes_sens as bs


@pytest.fixture(autouse=True, scope="session")
def usual_imports(doctest_namespace: dict) -> None:
    """Import for every example what its reader will have imported."""
    doctest_namespace.update(bs=bs, np=np, pm=pm)
