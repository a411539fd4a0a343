"""Estimated marginal means against emmeans, and Shapley values against brute force."""

import json
from contextlib import nullcontext
from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import assume, example, given
from hypothesis import strategies as st
from random_models import make_random_model
from reference.idioms import make_idiom_data
from scipy import stats
from support import (
    ROOT,
    assert_close,
    load_dataset,
    make_regression_data,
    parametrize_r_cases,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.inference.hypothesis.multiple_comparisons import (
    adjust_for_multiplicity,
    build_studentized_range_sf,
)
from formulareg.inference.importance import shapley

EMMEANS_CASES = json.loads((ROOT / "tests/reference/means.json").read_text())


@parametrize_r_cases("means")
def test_means_and_pairs_match_emmeans(case):
    fit, expected = fr.ols(case["formula"], load_dataset(case["data"])), case["expect"]
    means, pairs = fit.means(case["of"], case.get("by")), fit.pairs(case["of"], case.get("by"))
    assert_close(means[["mean", "se"]].T, [expected["mean"], expected["se"]])
    for name in ("difference", "se", "pvalue", "lower", "upper"):
        assert_close(pairs[name], expected["pairs"][name], 1e-6, 1e-9)


@pytest.mark.parametrize("case", EMMEANS_CASES, ids=lambda case: case["formula"])
def test_unbalanced_weighted_and_empty_cell_means_match_emmeans(case, tmp_path):
    data = make_idiom_data().assign(b=lambda d: (d.full > 6) * 1)
    options = {"weights": case["weights"], "subset": case["subset"]}
    expected_means, expected_pairs = (np.array(case[name], float) for name in ("means", "pairs"))
    by = case["by"][::-1] if isinstance(case["by"], list) else case["by"]
    args = case["of"], by, case["at"] or None
    for source in (data, write_parquet_parts(data, tmp_path)):
        fit = fr.ols(
            case["formula"], source, cov_type="HC3" if case["hc"] else "nonrobust", **options
        )
        has_non_estimable = np.isnan(expected_means).any()
        with pytest.warns(fr.FormulaRegWarning) if has_non_estimable else nullcontext():
            assert_close(fit.means(*args), expected_means, 1e-8)
            assert_close(fit.pairs(*args, adjust=case["adjust"]), expected_pairs, 1e-5, 1e-7)


@pytest.mark.parametrize("formula", ["y ~ g + C(h, Sum) * x", "y ~ 0 + h * x + g"])
@pytest.mark.parametrize("solver", ["ols", "ridge"])
def test_marginal_mean_equals_average_prediction_over_grid(formula, solver):
    data = make_regression_data(400, level_count=50)
    fit = fr.fit(formula, data, solver)
    grid = pd.DataFrame(product(data.g.unique(), "uvw"), columns=["g", "h"]).assign(x=data.x.mean())
    for name in "gh":
        assert_close(fit.means(name)["mean"], fit.predict(grid).groupby(grid[name]).mean())


@pytest.mark.parametrize(("mean_count", "df"), [(3, 1), (4, 3), (10, 20), (40, 500), (200, 8)])
def test_studentized_range_survival_function_matches_scipy(mean_count, df):
    q = np.array([0.3, 2, 4, 6, 9])
    assert_close(
        build_studentized_range_sf(mean_count, df)(q),
        stats.studentized_range.sf(q, mean_count, df),
        1e-6,
        1e-10,
    )


def test_slopes_by_a_factor_are_averaged_within_its_levels(data):
    fit = fr.ols("y ~ x * z + x * h", data, weights="w", cov_type="HC1")
    differences = fit.predict(data.assign(x=data.x + 1)) - fit.predict(data)
    assert_close(
        fit.slopes("x", by="h")["slope"],
        (differences * data.w).groupby(data.h).sum() / data.w.groupby(data.h).sum(),
        1e-7,
    )
    reference_fit = smf.ols("y ~ 0 + h + h:x", data).fit(cov_type="HC3")
    assert_close(
        fr.ols("y ~ x * h", data, cov_type="HC3").slopes("x", by="h")["se"],
        reference_fit.bse[3:],
        1e-6,
    )


def _compute_shapley_by_permutation(model, names):
    """Return the R-squared increase from each of `names`, averaged over all entry orders.

    Each subset of variables is fitted by SVD. The hypothesis example is rejected if the rank of
    any subset is ambiguous.
    """
    y = model.data.y.to_numpy()
    weights = model.data.w.to_numpy() if model.weights else np.ones(len(y))
    ssr_by_subset = {}
    for ordering in permutations(names):
        for size in range(len(names) + 1):
            if (subset := frozenset(ordering[:size])) not in ssr_by_subset:
                projection = model.compute_projection(
                    [term for term in model.terms if _parse_column_names(term) <= subset]
                )
                assume(projection is not None)
                ssr_by_subset[subset] = weights @ (y - projection[1]) ** 2
    ssr_decreases = [
        [
            ssr_by_subset[frozenset(ordering[: ordering.index(name)])]
            - ssr_by_subset[frozenset(ordering[: ordering.index(name) + 1])]
            for name in names
        ]
        for ordering in permutations(names)
    ]
    return np.mean(ssr_decreases, axis=0) / ssr_by_subset[frozenset()]


def _parse_column_names(term):
    """Return the names of the data columns in `term`, without function calls or powers."""
    return {variable.split("(")[-1].split(",")[0].split("^")[0].rstrip(")") for variable in term}


@given(st.integers(0, 10_000))
@example(1758)  # nearly aliased columns
def test_shapley_values_equal_mean_rsquared_increase_over_permutations(seed):
    model = make_random_model(seed)
    assume(model.intercept and len(set().union(*map(_parse_column_names, model.terms))) <= 4)
    fit = fr.ols(model.formula, model.data, weights=model.weights)
    shapley_values = fit.shapley()
    assert_close(
        shapley_values, _compute_shapley_by_permutation(model, list(shapley_values.index)), 0, 1e-5
    )
    assert_close(shapley_values.sum(), fit.rsquared)


def test_shapley_values_are_coding_invariant_and_need_no_training_data(tmp_path):
    data = make_regression_data(400, level_count=50)
    expected = fr.ols("y ~ C(g, Sum) + h * x + z", data).shapley()
    for formula in ("y ~ g + h * x + z", "y ~ 0 + g + h * x + z", "y ~ 0 + h * x + z + g"):
        fr.ols(formula, data).save(tmp_path / "model.json")
        assert_close(fr.load(tmp_path / "model.json").shapley()[expected.index], expected, 1e-6)


def test_sampled_shapley_values_approximate_exact_values(monkeypatch):
    fit = fr.ols("y ~ g + h * x + z + w + I(firm + x)", make_regression_data(400, level_count=50))
    exact_values = fit.shapley()
    monkeypatch.setattr(shapley, "MAX_EXACT_VARIABLES", 2)
    assert_close(fit.shapley(), exact_values, 0, 0.003)
    assert fit.shapley(seed=1).equals(fit.shapley(seed=1))


def test_collinear_predictors_both_have_large_shapley_values():
    shapley_values = fr.ols("Balance ~ . - ID", "ISLR::Credit").shapley()
    assert shapley_values[["Limit", "Rating"]].min() > 0.3


def test_tukey_adjustment_with_a_df_for_each_pair_matches_scipy():
    df, t = np.geomspace(1.5, 900, 45)[None], np.linspace(0.5, 5, 45)[None]
    pvalues, critical_values = adjust_for_multiplicity("tukey", t, df, 0.05)
    checked = np.s_[0, ::11]
    expected = stats.studentized_range.sf(np.sqrt(2) * t[checked], 10, df[checked])
    assert_close(pvalues[checked], expected, 1e-6)
    levels = stats.studentized_range.sf(np.sqrt(2) * critical_values[checked], 10, df[checked])
    assert_close(levels, np.full(5, 0.05), 1e-6)
