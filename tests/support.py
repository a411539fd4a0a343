"""Assertions, simulated data and R reference values shared by the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special

import formulareg as fr
from formulareg.solvers import BUILT_IN_SOLVERS

ROOT = Path(__file__).parents[1]
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
R_CASES = json.loads((ROOT / "tests/reference/lm_glmnet_loess.json").read_text())
MTCARS = json.loads((ROOT / "tests/reference/mtcars.json").read_text())
RANDOM_MODEL_COUNT = int(os.environ.get("RANDOM_MODELS", 200))
README_FORMULA = "Sales ~ TV * Radio + poly(TV, 3) + C(Ethnicity)"


def get_shared_data_path(name):
    """Return the path of `name` in ../shared/data, or skip the test if the file is missing."""
    if not (SHARED_DATA_DIRECTORY / name).exists():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA_DIRECTORY / name


def parametrize_r_cases(case_type):
    """Return a mark that parametrizes `case` over the `R_CASES` whose kind is `case_type`."""
    cases = [case for case in R_CASES if case["kind"] == case_type]
    assert cases, f"R has no {case_type} case"
    return pytest.mark.parametrize("case", cases, ids=[case["formula"] for case in cases])


def load_dataset(name):
    """Return the data of an R case: "diabetes.csv", "package::name" or a shared data file."""
    if name == "diabetes.csv":
        from sklearn.datasets import load_diabetes

        return load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "y"})
    return fr.read(name if "::" in name else get_shared_data_path(name))


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    """Assert elementwise closeness as floats. Shapes must match unless `expected` is a scalar."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape or not expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def make_regression_data(row_count=300, level_count=4, seed=0):
    """Return simulated data with a heteroscedastic response `y` that is nonlinear in `x`.

    `x` and `z` are numeric. `g` is a balanced factor with `level_count` levels. The three-level
    factor `h`, the weights `w` (1, 2 or 3) and the 25 clusters in `firm` are unrelated to `y`.
    """
    rng = np.random.default_rng(seed)
    codes = rng.permutation(row_count) % level_count
    x, z = rng.uniform(0, 10, row_count), rng.normal(size=row_count)
    noise = rng.normal(size=row_count) * (1 + x / 10)
    return pd.DataFrame(
        {
            "y": 1 + 0.5 * x + np.sin(x) - z + np.cos(codes) + noise,
            "x": x,
            "z": z,
            "g": [f"g{code:03d}" for code in codes],
            "h": rng.choice(list("uvw"), row_count),
            "w": rng.integers(1, 4, row_count).astype(float),
            "firm": rng.integers(0, 25, row_count),
        }
    )


def run_cli(*arguments, **options):
    """Run `python -m formulareg` with `arguments`, and return the `CompletedProcess`.

    A nonzero exit status does not raise. `options` go to `subprocess.run`.
    """
    argv = [sys.executable, "-m", "formulareg", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, check=False, **options)


def write_parquet_parts(data, directory, part_count=3):
    """Write `data` as `part_count` Parquet files, and return their glob, a streamed source."""
    for part_index, row_indices in enumerate(np.array_split(np.arange(len(data)), part_count)):
        data.iloc[row_indices].to_parquet(directory / f"part{part_index}.parquet", index=False)
    return str(directory / "part*.parquet")


LINKS = sm.families.links
# The statsmodels family for each (family, link) of formulareg.
FAMILIES = {
    ("binomial", "logit"): sm.families.Binomial(),
    ("binomial", "probit"): sm.families.Binomial(LINKS.Probit()),
    ("binomial", "cloglog"): sm.families.Binomial(LINKS.CLogLog()),
    ("poisson", "log"): sm.families.Poisson(),
    ("gamma", "log"): sm.families.Gamma(LINKS.Log()),
    ("gaussian", "log"): sm.families.Gaussian(LINKS.Log()),
    ("gaussian", "identity"): sm.families.Gaussian(),
}


def make_glm_data(family, seed=0, row_count=400, level_count=4):
    """Return `make_regression_data` with `y` drawn from `family`, given `x`, `z` and `h`.

    Any family other than binomial, Poisson and negative binomial gets a positive gamma response.
    """
    data, rng = make_regression_data(row_count, level_count, seed), np.random.default_rng(seed)
    linear_predictor = 0.15 * (data.x - 5) - 0.4 * data.z + 0.3 * (data.h == "u")
    responses = {
        "binomial": rng.uniform(size=row_count) < special.expit(linear_predictor),
        "poisson": rng.poisson(2 * np.exp(linear_predictor)),
        "negative_binomial": rng.poisson(np.exp(linear_predictor) * rng.gamma(2, size=row_count)),
    }
    return data.assign(
        y=responses.get(family, np.exp(linear_predictor) * rng.gamma(9, size=row_count)) * 1.0
    )


# Every built-in solver, in a form that accepts a continuous response with no further settings.
SOLVERS = [fr.GLM(family="gaussian") if name == "glm" else name for name in BUILT_IN_SOLVERS]
