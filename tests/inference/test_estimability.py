"""Non-estimable quantities are NaN, and results are invariant to level names and coding.

The reference is statsmodels, a known value or the same model recoded.
"""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from random_models import make_random_model
from statsmodels.stats.anova import anova_lm
from support import RANDOM_MODEL_COUNT, README_FORMULA, assert_close, make_regression_data

import formulareg as fr

MODEL_COUNT = RANDOM_MODEL_COUNT // 4
EMPTY_CELL_DATA = pd.DataFrame(
    {"a": list("ppppqqqqrr"), "b": list("uuvvuuvvuu"), "y": [1, 2, 3, 4, 2, 3, 9, 10, 5, 6]}
)
parametrize_codings = pytest.mark.parametrize(
    "a", ["a", "C(a, ref='r')", "C(a, ref='q')", "C(a, Helmert)"]
)


def assert_warns_not_estimable():
    return pytest.warns(fr.FormulaRegWarning, match="not estimable.* aliased")


@parametrize_codings
@pytest.mark.parametrize("solver", ["ols", "gd"])
def test_empty_cell_predictions_and_slopes_are_nan(a, solver):
    fit = fr.fit(f"y ~ {a} * b", EMPTY_CELL_DATA, solver)
    with assert_warns_not_estimable():
        assert fit.slopes("b").isna().all(axis=None)
    with assert_warns_not_estimable():
        assert_close(fit.predict({"a": ["r", "r"], "b": ["v", "u"]}), [np.nan, 5.5])
    with assert_warns_not_estimable():
        assert_close(fit.slopes("b", at={"a": ["q", "r"]})["slope"], [7, np.nan])
    figure = fit.plot("fit", "a", by="b")
    assert "Non-estimable" in figure.get_suptitle()


def test_only_contrasts_involving_empty_cell_are_nan():
    with assert_warns_not_estimable():
        assert_close(
            fr.ols("y ~ a * b", EMPTY_CELL_DATA).slopes("a", at={"b": "v"})["slope"], [6, np.nan]
        )
    fit = fr.ols("y ~ a * C(b, ref='v')", EMPTY_CELL_DATA)
    assert_close(fit.test("a[T.q] = 0")["estimate"], 6)
    with assert_warns_not_estimable():
        assert np.isnan(fit.test("a[T.r] = 0")["pvalue"])


@parametrize_codings
def test_type_3_anova_rejects_empty_cell(a):
    fit = fr.ols(f"y ~ {a} * b", EMPTY_CELL_DATA)
    with pytest.raises(
        fr.DataError, match=r"the cell .* = r, b = v is empty\. Use anova\(type=2\)"
    ):
        fit.anova(type=3)
    with assert_warns_not_estimable():
        assert np.isnan(fit.test("b")["pvalue"])
    assert_close(fit.test(f"{a}:b")["F"], 25)


def test_quadratic_is_not_estimable_between_two_observed_values():
    year, g = [2001, 2002, 2003, 2004, 2001, 2001, 2003, 2003], list("aaaabbbb")
    fit = fr.ols("y ~ g * (year + I(year^2))", {"year": year, "g": g, "y": np.cos(range(8))})
    with assert_warns_not_estimable():
        assert fit.predict({"g": ["b", "b"], "year": [2002, 2003]}).isna().tolist() == [True, False]


def test_estimable_hypothesis_may_include_aliased_column(small):
    fit = fr.ols("y ~ x + twice", small.assign(twice=2 * small.x))
    assert_close(fit.test("x + 2 * twice = 0")["t"], smf.ols("y ~ x", small).fit().tvalues["x"])
    with assert_warns_not_estimable():
        assert np.isnan(fit.test("x")["F"])


def test_slope_is_estimable_with_redundant_transform(marketing):
    full_rank_fit = fr.ols("Sales ~ TV * Radio + I(TV^2) + I(TV^3) + C(Ethnicity)", marketing)
    assert_close(fr.ols(README_FORMULA, marketing).slopes("TV"), full_rank_fit.slopes("TV"), 1e-6)


@pytest.mark.parametrize("dose_term", ["C(dose)", "C(dose, ref=2)", "C(dose, Poly)"])
def test_term_test_is_type_3_and_importance_drops_interactions(dose_term, tmp_path):
    fr.ols(f"len ~ supp * {dose_term}", "datasets::ToothGrowth").save(tmp_path / "model.json")
    fit = fr.load(tmp_path / "model.json")
    assert_close(fit.test("supp")["pvalue"], 0.000231, atol=5e-7)
    assert_close(fit.importance()["r2_lost"][:2], [0.09086, 0.73424], atol=5e-6)


@pytest.mark.parametrize("level_count", [3, 40])
def test_type_3_anova_matches_sum_coding(level_count):
    data = make_regression_data(900, level_count)
    formula = "y ~ x * {g} * {h} + z:{h}" if level_count == 3 else "y ~ {g} * {h} + x * {h}"
    actual = fr.ols(formula.format(g="g", h="h"), data).anova(3)
    expected = anova_lm(smf.ols(formula.format(g="C(g, Sum)", h="C(h, Sum)"), data).fit(), typ=3)
    assert_close(np.sort(actual["sum_sq"]), np.sort(expected["sum_sq"][1:]), 1e-8)


@pytest.mark.parametrize(
    ("rhs", "name", "contrast_count"),
    [
        ("cut(TV, 3)", "TV", 2),
        ("I(TV > 150)", "TV", 1),
        ("TV + I(TV > 150)", "I(TV > 150)", 1),
        ("I(TV > 100) + I(TV > 200)", "TV", 2),
    ],
)
def test_slopes_of_discretized_variable_are_level_contrasts(marketing, rhs, name, contrast_count):
    fit = fr.ols(f"Sales ~ {rhs}", marketing)
    level_params = fit.params[-contrast_count:]
    assert_close(fit.slopes(name)["slope"], level_params.cumsum() if "200" in rhs else level_params)


@pytest.mark.parametrize("level_count", [3, 40])
@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3", "HAC", "cluster"])
def test_robust_standard_error_determined_by_one_row_is_nan(cov_type, level_count):
    data = make_regression_data(600, level_count)
    data.loc[7, "g"] = "lone"
    fit = fr.ols(
        "y ~ x + g",
        data,
        weights="w",
        cov_type=cov_type,
        cluster="firm" if cov_type == "cluster" else None,
    )
    assert fit.bse.index[fit.bse.isna()].tolist() == ["g[T.lone]"]
    assert "zero by construction" in fit.notes[-1]
    assert np.isnan([fit.test("g")["F"], fit.slopes("g")["se"].iloc[-1], fit.fvalue]).all()
    assert fit.cov_params()["g[T.lone]"].isna().all()
    with pytest.warns(fr.FormulaRegWarning, match="interval is NaN for 1 row"):
        intervals = fit.predict(data[6:8], interval="confidence")
    assert intervals.isna().sum(axis=1).tolist() == [0, 2]


@pytest.mark.parametrize("rhs", ["x + C(firm) + g", "x + g + treated", "x * C(firm)", "x + unit"])
@pytest.mark.parametrize("level_count", [3, 40])
def test_clustered_standard_error_determined_by_one_cluster_is_nan(rhs, level_count):
    data = make_regression_data(600, level_count)
    data["treated"] = 1.0 * (data.firm == 3) * (data.x > 5)
    data["unit"] = np.where(data.index % 2, data.firm.astype(str), data.g)
    y, x = fr.design_matrices(f"y ~ {rhs}", data)
    basis, is_degenerate = np.linalg.qr(x).Q, np.zeros(x.shape[1], bool)
    for _, rows in data.groupby("firm"):
        left_vectors, singular_values, _ = np.linalg.svd(basis[rows.index], full_matrices=False)
        coefficient_loadings = (
            np.linalg.pinv(x)[:, rows.index] @ left_vectors[:, singular_values > 1 - 1e-9]
        )
        is_degenerate |= (np.abs(coefficient_loadings) > 1e-9).any(axis=1)
    reference_fit = sm.OLS(y, x).fit(cov_type="cluster", cov_kwds={"groups": data.firm})
    with np.errstate(invalid="ignore"):
        assert_close(
            fr.ols(f"y ~ {rhs}", data, cluster="firm").bse,
            reference_fit.bse.mask(is_degenerate),
            1e-7,
        )


def make_recoded_model(model, rng):
    """Return a formula with random contrasts and, by column, a permutation of the level names."""
    level_mappings, formula = {}, model.formula
    for name in ("a", "b", "c", "region", "many"):
        if name in model.data:
            levels = model.data[name].unique()
            level_mappings[name] = dict(zip(levels, rng.permutation(levels), strict=True))
            coding = rng.choice(["Sum", "Helmert", "Diff", f"ref='{levels[0]}'"])
            formula = re.sub(rf"\b{name}\b", f"C({name}, {coding})", formula)
    return formula.replace("factor(year)", "C(year, Sum)"), level_mappings


def compute_results(model, formula, level_mappings):
    """Return the results that must be invariant to coding, by name.

    `formula` is fitted to `model.data` with its levels renamed by `level_mappings`.
    """

    def rename_rows(rows):
        return rows.assign(
            **{
                name: rows[name].map(mapping).fillna("new")
                for name, mapping in level_mappings.items()
            }
        )

    data = rename_rows(model.data)
    new_data = model.data.apply(
        lambda column: np.roll(column, len(column.name) + ord(column.name[0]))
    )
    new_data.loc[0, "c"] = "new"
    fit = fr.ols(formula, data, weights=model.weights)
    robust_fit = fr.ols(formula, data, weights=model.weights, cov_type="HC3")
    terms = fit.anova().index[:-1]
    results = {
        "predictions": robust_fit.predict(
            rename_rows(new_data), interval="confidence", unseen="average"
        ),
        "type 1": fit.anova(),
        "type 2": robust_fit.anova(2),
        "r2_lost": fit.importance()["r2_lost"],
        "tests": [call_or_nan(lambda term=term: fit.test(term)["F"]) for term in terms],
        "slope": call_or_nan(lambda: fit.slopes("z").to_numpy()),
    }
    interacted_variables = {variable for term in model.terms if len(term) > 1 for variable in term}
    for name in ("x", "z", "size", "built"):
        if name in fit.params and not any(name in variable for variable in interacted_variables):
            results[name] = [fit.params[name], robust_fit.bse[name]]
    if fit.df_resid > 30:
        checks = fit.diagnose().checks
        results["checks"] = [
            [check.value, len(check.remedies), bool(check.finding)] for check in checks
        ]
        results["scores"] = call_or_nan(lambda: fr.cross_validate(fit, data, folds=3))
    return results


def call_or_nan(function):
    """Return `function()`, or NaN if it raises `FormulaRegError`."""
    try:
        return function()
    except fr.FormulaRegError:
        return np.nan


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, MODEL_COUNT, 25))
def test_results_are_invariant_to_level_names_and_coding(first_seed):
    for seed in range(first_seed, first_seed + 25):
        model = make_random_model(seed)
        if model.compute_projection() is None or "^3" in model.formula:
            continue
        with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
            expected = compute_results(model, model.formula, {})
            actual = compute_results(model, *make_recoded_model(model, np.random.default_rng(seed)))
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, 1e-4, 1e-6, err_msg=f"{name}, {seed}")
