"""A solver's tuned settings and title reach results and reports without code of their own."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import formulareg as fr
from formulareg.errors import NotAvailableError
from formulareg.estimation.solution import CVCurve, Linear


@dataclass(frozen=True)
class Tuned:
    title: ClassVar[str] = "Fixed Slope"

    def solve(self, problem):
        curve = CVCurve("depth", np.array([1, 2, 3]), np.array([9.0, 4.5, 4.0]), np.ones(3), 2)
        return Linear(0.0, np.ones(problem.width), tuned={"depth": 3, "width": {"x": 2}}, cv=curve)


@pytest.fixture
def data():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["y", "x", "z"])


def test_rule_attributes_follow_from_cv_curve(data):
    result = fr.fit("y ~ x", data, Tuned())
    assert (result.depth_min, result.depth_1se) == (3, 2)
    assert {"depth_min", "depth_1se"} <= set(dir(result))


def test_rule_attribute_requires_cross_validation(data):
    result = fr.fit("y ~ x + z", data, "pcr", components=1)
    with pytest.raises(NotAvailableError, match="tuned by cross-validation"):
        _ = result.components_min


def test_compare_shows_tuned_settings(data):
    results = fr.fit("y ~ x", data, Tuned()), fr.fit("y ~ x + z", data, "pls", components=1)
    lines = fr.compare(*results).as_csv().splitlines()
    assert {"depth,3,", "width of x,2,", "components,,1"} <= set(lines)


def test_summary_uses_solver_title(data):
    assert "Fixed Slope Regression Results" in str(fr.fit("y ~ x", data, Tuned()).summary())
