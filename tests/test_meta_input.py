"""What a meta-analysis makes of its columns, labels and thresholds."""

import numpy as np
import pandas as pd
import pytest

import bayes_sens as bs

STUDIES = pd.DataFrame(
    {"y": [0.3, 0.5, 0.0, 0.6, 0.35, 0.1], "x": [0.15, 0.16, 0.09, 0.09, 0.12, 0.1]}
)


@pytest.mark.parametrize("name", ["se", "SE", "sei", "seTE", "std_err", "s", "sqrt_var", "value"])
def test_a_third_argument_must_be_named_as_a_variance(name):
    data = STUDIES.rename(columns={"x": name})
    with pytest.raises(bs.InputError, match=f"se='{name}'.*variance='{name}'"):
        bs.MetaAnalysis(data, "y", name)
    assert f"variances, in '{name}'" in repr(bs.MetaAnalysis(data, "y", variance=name))
    assert f"standard errors, in '{name}'" in repr(bs.MetaAnalysis(data, "y", se=name))


@pytest.mark.parametrize("name", ["vi", "v", "var", "Variance", "var_g", "vi.z", "v1i"])
def test_variances_need_no_keyword(name):
    found = bs.MetaAnalysis(STUDIES.rename(columns={"x": name}), "y", name).estimate()
    assert found.equals(bs.MetaAnalysis(STUDIES, "y", variance="x").estimate())


def test_repeated_labels_are_refused_and_blank_ones_are_not():
    with pytest.raises(bs.InputError, match=r"repeats 'a'.*cluster=.*combine each study's"):
        bs.MetaAnalysis(STUDIES.assign(study=[*"abcde", "a "]), "y", se="x", label="study")
    problem = bs.MetaAnalysis(STUDIES.assign(study=[*"abcd", "", ""]), "y", se="x", label="study")
    assert problem.estimate().equals(bs.MetaAnalysis(STUDIES, "y", se="x").estimate())


@pytest.mark.parametrize(
    "options", [{"ratio": True, "biases": []}, {"biases": [bs.meta.Misclassification(0.3)]}]
)
def test_every_call_refuses_1_as_the_threshold_of_a_log_ratio(options):
    biases = [bs.meta.Copas("positive"), *options["biases"]]
    problem = bs.MetaAnalysis(STUDIES, "y", se="x", **options | {"biases": biases})
    assert "ratio_lower" in repr(problem.estimate())
    for call in (
        lambda: problem.tipping_point("effect", "unpublished", 1),
        lambda: problem.tipping_point("effect", "p_least_precise", 1),
        lambda: bs.plot.copas_contour(problem, value=1),
    ):
        with pytest.raises(bs.InputError, match="log ratio"):
            call()


def test_the_chance_of_publication():
    steps = bs.MetaAnalysis(STUDIES, "y", se="x", biases=bs.meta.StepSelection("positive"))
    found = steps.publication_chance([0.19, 0.2], 0.1, {"selection_ratio": 4})
    np.testing.assert_allclose(found, [0.25, 1])
    copas = bs.MetaAnalysis(STUDIES, "y", se="x", biases=bs.meta.Copas("positive"))
    at = {"p_least_precise": 0.4, "p_most_precise": 0.9}
    found = copas.publication_chance(0.3, [0.16, 0.09], at | {"rho_selection": 0})
    np.testing.assert_allclose(found, [0.4, 0.9])
    rising = copas.publication_chance([0, 0.5], 0.12, at | {"rho_selection": 0.5})
    assert rising[0] < rising[1]
    np.testing.assert_allclose(copas.publication_chance([0, 0.5], 0.12), 1)
    with pytest.raises(bs.InputError, match="positive"):
        copas.publication_chance(0.3, 0)
