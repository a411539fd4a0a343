"""Generalized mixed models with more random slopes than 72 rows can support."""

import numpy as np
import pandas as pd
import pytest

import formulareg as fr
from formulareg.estimation.glmm.objective import Objective


def fit_random_slopes(seed, slope_count, group_count):
    rng = np.random.default_rng(seed)
    x, groups = rng.normal(size=(72, slope_count)), np.arange(72) % group_count
    eta = 0.5 * x[:, 0] + 0.5 * rng.normal(size=group_count)[groups]
    data = pd.DataFrame(x).add_prefix("x")
    formula = f"y ~ x0 + ({' + '.join(data)} | g)"
    data = data.assign(g=groups, y=1 * (rng.logistic(size=72) < eta))
    return fr.mixed(formula, data, family="binomial")


@pytest.fixture
def evaluations(monkeypatch):
    calls, evaluate = [], Objective.evaluate
    monkeypatch.setattr(Objective, "evaluate", lambda *args: calls.append(1) or evaluate(*args))
    return calls


def test_diverging_variances_are_rejected_early_with_the_cause(evaluations):
    with pytest.raises(fr.ConvergenceError, match="nearly separate the responses"):
        fit_random_slopes(6, 10, 4)
    assert len(evaluations) < 400


@pytest.mark.slow
def test_a_slow_restart_is_abandoned(evaluations):
    assert fit_random_slopes(1, 5, 6).is_singular
    assert len(evaluations) < 400
