import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("agg")
pytest.register_assert_rewrite("contract", "presentation")
settings.register_profile(
    "quick",
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_the_samplers_agree" and item.cls.nuts == "slow":
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
