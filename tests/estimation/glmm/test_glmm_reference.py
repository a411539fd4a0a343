"""Generalized mixed models against glmmTMB, and against glmer where there is quadrature."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import formulareg as fr

CASES = json.loads((Path(__file__).parents[2] / "reference" / "glmm.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=[case["formula"] for case in CASES])
def test_fit_matches_r(case):
    quadrature, expected = case.get("quadrature", 1), case["expect"]
    fit = fr.mixed(case["formula"], case["data"], case["family"], quadrature=quadrature)
    if "llf" in expected:
        assert fit.llf == pytest.approx(expected["llf"], abs=1e-6)
    assert_close(fit.params, expected["params"], 2e-4)
    assert_close(fit.bse, expected["bse"], 2e-4)
    assert list(fit.cov_re) == list(expected["cov_re"])
    assert_close(np.ravel([*fit.cov_re.values()]), np.ravel([*expected["cov_re"].values()]), 2e-4)
    if "theta" in expected:
        assert_close(fit.solution.family.theta, expected["theta"], 1e-4)
