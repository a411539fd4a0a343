"""Linear mixed models against lme4, lmerTest and emmeans."""

import json
from pathlib import Path

import numpy as np
import pytest

import formulareg as fr

CASES = json.loads((Path(__file__).parents[2] / "reference" / "mixed.json").read_text())


def assert_matches(actual, expected, rtol=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("case", CASES, ids=[case["formula"] for case in CASES])
def test_fit_matches_lme4(case):
    fit = fr.mixed(case["formula"], case["data"], reml=case.get("reml", True))
    expected = case["expect"]
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-6)
    assert fit.is_singular == expected["is_singular"]
    for name in ("params", "bse", "scale"):
        assert_matches(getattr(fit, name), expected[name])
    assert_matches(fit.coef_table()["df"], expected["df"], 1e-3)
    assert_matches(fit.fittedvalues[:5], expected["fitted"])
    if "||" in case["formula"]:  # lme4 lists each independent effect as a factor of its own
        assert_matches(fit.cov_re["Subject"], np.diagflat([*expected["cov_re"].values()]))
    else:
        assert list(fit.cov_re) == list(expected["cov_re"])
        for label, covariance in expected["cov_re"].items():
            assert_matches(fit.cov_re[label].to_numpy().ravel(), covariance, 1e-3)
    for name in ("anova", "means", "pairs"):
        for column, values in expected.get(name, {}).items():
            table = fit.anova() if name == "anova" else getattr(fit, name)(case["of"])
            assert_matches(table[column], values, 1e-3)
