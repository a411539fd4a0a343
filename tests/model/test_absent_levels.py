"""An absorbed factor with levels absent from a `by` group, against its dummy variables."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr
from formulareg.design.spec import model_spec

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")

OPERATIONS = [
    lambda fit, data: fit.params,
    lambda fit, data: fit.bse,
    lambda fit, data: fit.predict(data, interval="confidence"),
    lambda fit, data: fit.predict(data.assign(g="new"), interval="confidence", unseen="average"),
    lambda fit, data: fit.predict(data.assign(k=0)),
]
GROUP_OPERATIONS = [
    *OPERATIONS[:4],
    lambda fit, data: [fit.df_resid, fit.aic],
    lambda fit, data: fit.anova(),
    lambda fit, data: fit.vif(),
    lambda fit, data: fit.means("g"),
    lambda fit, data: fit.slopes("x"),
    lambda fit, data: fit.influence(),
    lambda fit, data: fit.bootstrap(3),
]


def compute_results(data, path, formula, options):
    """Return the fit by `k`, and the results of each operation on it.

    `OPERATIONS` run on the fit and on a copy loaded from `path`, and `GROUP_OPERATIONS` run on
    each group's fit.
    """
    fit = fr.fit(formula, data, by="k", **options)
    fit.save(path)
    results = [operation(model, data) for model in (fit, fr.load(path)) for operation in OPERATIONS]
    results += [operation(fit[key], data) for key in range(3) for operation in GROUP_OPERATIONS]
    return fit, results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + g", {}),
        ("y ~ g + x", {"cov_type": "HC1", "weights": "w"}),
        ("y ~ x + g", {"cluster": "firm"}),
        ("y ~ 0 + g + x", {}),
        ("count ~ x + g", {"solver": "glm", "family": "poisson"}),
        ("sparse_count ~ x + g", {"solver": "glm", "family": "poisson"}),
    ],
)
def test_absorbed_factor_with_absent_levels_matches_dummies_per_group(
    tmp_path, monkeypatch, formula, options
):
    rng, row_count = np.random.default_rng(0), 900
    level_codes, k = rng.integers(0, 40, row_count), np.arange(row_count) % 3
    data = pd.DataFrame(
        {"g": [f"g{code:02}" for code in level_codes], "k": k, "x": rng.normal(size=row_count)}
    )
    data = data.assign(
        y=data.x + level_codes / 9 + rng.normal(size=row_count), w=rng.uniform(1, 2, row_count)
    )
    data = data.assign(count=rng.poisson(9, row_count), firm=rng.integers(0, 50, row_count))
    data["sparse_count"] = data["count"] * (level_codes != 7)
    # Groups 0 and 1 lack some interior levels, and group 1 also lacks the reference level and the
    # last level. Group 2 has every level.
    data = data[~((k < 2) & (level_codes % 9 == 4) | (k == 1) & (level_codes % 39 == 0))]
    fit, actual = compute_results(data, tmp_path / "model.json", formula, options)
    assert fit[2].solution.has_absorbed_factor or "sparse" in formula
    monkeypatch.setattr(model_spec, "_ABSORPTION_LEVEL_THRESHOLD", 100)
    _, expected = compute_results(data, tmp_path / "model.json", formula, options)
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert_close(actual_value, expected_value, 1e-5, 1e-7)
