"""Each "yes" of docs/capabilities.md gives the right answer.

A `check_` function takes a `SolverCase` and the output of an operation. It compares that output
with statsmodels, a textbook formula or an equivalent model. REML estimates the smooth of these
data as a straight line, so least squares is the reference for the additive model.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from capability_references import (
    build_design,
    build_firm_indicators,
    build_local_smoother,
    compute_estimates,
    compute_laplace_means,
    fit_statsmodels,
)
from scipy import special, stats
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.stattools import durbin_watson
from support import assert_close
from test_capabilities import (
    ATOL,
    DRAW_COUNT,
    OPERATIONS,
    RTOL,
    SolverCase,
    read_documented_column,
)

import formulareg as fr
from formulareg.solvers import BUILT_IN_SOLVERS

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")

G_LABEL = "g[T.g001]"
LABELS = ["Intercept", "x", G_LABEL]


def assert_matches(actual, expected):
    assert np.isfinite(np.asarray(expected, float)).all()
    assert_close(actual, expected, RTOL, ATOL)


def assert_t_interval(lower, upper, center, variance, df):
    """Assert a 95% interval. If `df` is NaN, allow any from the 7 between firms to infinity."""
    assert_matches((lower + upper) / 2, center)
    quantiles = (upper - lower) / 2 / np.sqrt(variance)
    if np.isnan(df):
        assert np.all((stats.norm.ppf(0.975) < quantiles) & (quantiles < stats.t.ppf(0.975, 6)))
    else:
        assert_matches(quantiles, stats.t.ppf(0.975, df))


def fit_without(case, variable):
    """Return the fit of a formula that is written without the term in `variable`."""
    terms = case.formula.removeprefix("y ~ ").split(" + ")
    del terms["xg".index(variable)]
    return fr.fit(f"y ~ {' + '.join(terms)}", case.data, case.solver, **case.settings)


def predict_held_out(case, fold_labels):
    predictions = [
        case.fit(data=case.data.drop(rows.index)).predict(rows)
        for _, rows in case.data.groupby(fold_labels)
    ]
    return pd.concat(predictions).sort_index()


def compute_losses(case, predictions):
    """Return the unit deviances, which are squared errors except in the Poisson fit."""
    y = case.data.y
    return 2 * special.kl_div(y, predictions) if case.solver == "glm" else (y - predictions) ** 2


def check_imputation(case, actual):
    x = case.data_with_missing.x
    filled_data = case.data.assign(x=x.fillna(x.median()), is_missing=x.isna())
    expected = case.fit(" - g + is_missing", filled_data)
    assert str(actual.summary())
    assert_matches(actual.predict(case.data_with_missing), expected.predict(filled_data))


def check_poisson_family(case, actual):
    data, means = case.data, actual.predict(case.data)
    assert str(actual.summary())
    if case.solver == "mixed":
        assert_matches(means, compute_laplace_means(data))
        return
    # The link is the logarithm, and the score equals the gradient of the penalty.
    log_ratios = np.log(
        actual.predict(data.assign(g="g001")) / actual.predict(data.assign(g="g000"))
    )
    assert_matches(log_ratios, actual.params[G_LABEL])
    columns = build_design(data)[:, 1:]
    scores = (data.y - means) @ stats.zscore(columns) / len(data)
    gradient = 0
    if case.solver in ("ridge", "lasso"):
        slopes = actual.params[LABELS[1:]] * columns.std(axis=0)
        gradient = case.settings["alpha"] * (slopes if case.solver == "ridge" else np.sign(slopes))
    assert_matches(scores, gradient)
    assert_matches(means.sum(), data.y.sum())


def check_fixed_effects(case, actual):
    if case.solver in ("gd", "grid"):
        expected = fr.ols("y ~ x + g + C(firm)", case.data)
    elif case.solver in ("stepwise", "best_subset"):
        expected = case.fit(" + C(firm)", keep=["C(firm)"])
    elif case.solver in ("ols", "glm", "gam"):
        expected = case.fit(" + C(firm)")
    else:
        expected = case.fit(" + C(firm)", penalty_weights={"C(firm)": 0})
    case.assert_same_predictions(actual, expected)


def check_clustered_errors(case, actual):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": case.data.firm}}
    assert_matches(actual, fit_statsmodels(case.solver, case.data, **options).bse)


def check_params(case, actual):
    if case.solver == "gam":  # the basis of the smooth is centered
        intercept, slope, effect = compute_estimates("ols", case.data).params
        assert_matches(actual.iloc[[0, -1]], [intercept + slope * case.data.x.mean(), effect])
    elif case.solver in ("ols", "glm", "mixed", "lad", "huber"):
        assert_matches(actual, compute_estimates(case.solver, case.data).params[:3])
    else:
        assert_matches(build_design(case.data) @ actual[LABELS], case.result.predict(case.data))


def check_confidence_limits(case, actual):
    (standard_errors, limits), expected = actual, compute_estimates(case.solver, case.data)
    indices = [2] if case.solver == "gam" else [0, 1, 2]
    labels, variances = np.take(LABELS, indices), expected.covariance[indices, indices]
    assert_matches(standard_errors[labels], np.sqrt(variances))
    lower, upper = limits.loc[labels].to_numpy().T
    assert_t_interval(lower, upper, expected.params[indices], variances, expected.df)


def assert_wald_test(case, row, index):
    """Assert that `row` tests coefficient `index` against zero."""
    params, covariance, df = compute_estimates(case.solver, case.data)
    statistic = params[index] ** 2 / covariance[index, index]
    pvalue = 2 * stats.t.sf(np.sqrt(statistic), row["df_resid"] if np.isnan(df) else df)
    assert_matches(row[["df", "chi2" if case.solver == "glm" else "F"]], [1, statistic])
    assert_matches(np.log(row["pvalue"]), np.log(pvalue))


def check_anova(case, actual):
    for index in (1, 2):
        row = actual.iloc[index - 1]
        if case.solver == "glm":
            full, reduced = (
                fit_statsmodels("glm", case.data, columns)
                for columns in ([0, 1, 2], [0, 3 - index])
            )
            statistic = reduced.deviance - full.deviance
            assert_matches(row[["chi2", "pvalue"]], [statistic, stats.chi2.sf(statistic, 1)])
        else:
            assert_wald_test(case, row, index)


def check_aic(case, actual):
    parameter_count = 5 if case.solver == "mixed" else 3
    assert_matches(actual, 2 * parameter_count - 2 * fit_statsmodels(case.solver, case.data).llf)


def check_bootstrap(case, actual):
    if case.solver == "mixed":  # simulated responses reproduce the model's standard errors
        params, covariance, _ = compute_estimates("mixed", case.data)
        assert_matches(actual["estimate"][LABELS], params[:3])
        assert_close(
            case.result.bootstrap(500)["se"][LABELS], covariance.diagonal()[:3] ** 0.5, 0.1
        )
        return
    row_count, estimates = len(case.data), []
    for draw_index in range(DRAW_COUNT):
        indices = np.random.default_rng([0, draw_index]).integers(0, row_count, row_count)
        estimates.append(case.fit(data=case.data.iloc[np.sort(indices)]).params)
    estimates = pd.DataFrame(estimates)
    expected = np.c_[estimates.std(), estimates.quantile([0.025, 0.975]).T]
    actual = actual[["se", "lower", "upper"]]
    if case.solver == "gam":  # a separate fit has its own knots, and so its own basis
        assert_close(actual.loc[G_LABEL], expected[-1], 0.05)
    else:
        assert_matches(actual, expected)


def check_means_and_pairs(case, actual):
    grid = pd.DataFrame({"x": case.data.x.mean(), "g": ["g000", "g001"]})
    first, second = case.result.predict(grid, **{"random": False} if case.solver == "mixed" else {})
    means, pairs = actual
    assert_matches(means["mean"], [first, second])
    assert_matches(pairs.iloc[:, 0], [second / first if case.solver == "glm" else second - first])


def compute_marginal_rsquared(data, columns):
    fit = fit_statsmodels("mixed", data, columns)
    fixed_variance = np.var(fit.model.exog @ fit.fe_params, ddof=1)
    return fixed_variance / (fixed_variance + fit.cov_re[0, 0] + fit.scale)


def check_importance(case, actual):
    if case.solver == "mixed":
        rsquared = [compute_marginal_rsquared(case.data, c) for c in ([0, 1, 2], [0, 2], [0, 1])]
    else:
        null_loss = compute_losses(case, case.data.y.mean()).sum()
        fits = case.result, fit_without(case, "x"), fit_without(case, "g")
        rsquared = [1 - compute_losses(case, f.predict(case.data)).sum() / null_loss for f in fits]
    losses = np.subtract(rsquared[0], rsquared[1:])
    assert_matches(actual[["r2_lost", "share"]], np.c_[losses, losses / rsquared[0]])


def check_shapley(case, actual):
    both, x, g = (
        fit_statsmodels("ols", case.data, columns).rsquared
        for columns in ([0, 1, 2], [0, 1], [0, 2])
    )
    assert_matches(actual, [(x + both - g) / 2, (g + both - x) / 2])


def check_vif(case, actual):
    solver = case.solver if case.solver in ("glm", "mixed") else "ols"
    covariance = compute_estimates(solver, case.data).covariance[1:3, 1:3]
    expected = covariance.diagonal().prod() / np.linalg.det(covariance)
    assert_matches(actual["vif"] - 1, [expected - 1] * 2)


def check_influence(case, actual):
    expected = fit_statsmodels(case.solver, case.data).get_influence()
    assert_matches(actual["leverage"], expected.hat_matrix_diag)
    assert_matches(actual["cooks_d"], expected.cooks_distance[0])


def check_diagnosis(case, actual):
    values = {check.statistic: check.value for check in actual.checks}
    if case.solver == "glm":
        expected = fit_statsmodels("glm", case.data)
        assert_matches(values["Pearson / df"], expected.pearson_chi2 / expected.df_resid)
        return
    fitted = case.result.predict(case.data)
    residuals = case.data.y - fitted - np.mean(case.data.y - fitted)
    assert_matches(values["Durbin-Watson"], durbin_watson(residuals))
    if case.solver not in ("gam", "mixed"):  # these test on a basis, or with studentized residuals
        has_leverages = case.solver in ("ols", "stepwise", "best_subset")
        regressors = build_design(case.data) if has_leverages else np.vander(fitted, 3)
        assert_matches(values["Breusch-Pagan"], het_breuschpagan(residuals, regressors)[0])


def compute_mean_distribution(case):
    """Return each row's linear predictor, its variance, the error variance and the df."""
    data = case.data
    if case.solver == "lwlr":
        smoother = build_local_smoother(data, case.settings["bandwidth"])
        centers, df = smoother @ data.y, np.sum((np.eye(len(data)) - smoother) ** 2)
        error_variance = np.sum((data.y - centers) ** 2) / df
        return centers, error_variance * np.sum(smoother**2, axis=1), error_variance, df
    params, covariance, df = compute_estimates(case.solver, data)
    design = np.c_[build_design(data), build_firm_indicators(data)][:, : len(params)]
    variances = np.vecdot(design @ covariance, design)
    return design @ params, variances, fit_statsmodels(case.solver, data).scale, df


def check_confidence_intervals(case, actual):
    centers, variances, _, df = compute_mean_distribution(case)
    limits = np.log(actual) if case.solver == "glm" else actual
    assert_t_interval(limits["lower"], limits["upper"], centers, variances, df)


def check_prediction_intervals(case, actual):
    if case.solver in ("ols", "gam", "mixed", "lwlr"):
        centers, variances, error_variance, df = compute_mean_distribution(case)
        assert_t_interval(actual["lower"], actual["upper"], centers, variances + error_variance, df)
        return
    fold_labels = np.random.default_rng(10).permutation(len(case.data)) % 10
    residuals = case.data.y - predict_held_out(case, fold_labels)
    quantiles = np.quantile(residuals, [0.025, 0.975], method="weibull")
    expected = np.add.outer(case.result.predict(case.data).to_numpy(), quantiles)
    assert_matches(actual[["lower", "upper"]], expected)


def check_cross_validation(case, actual):
    losses = compute_losses(case, predict_held_out(case, case.data.h))
    assert_matches(actual["deviance" if case.solver == "glm" else "mse"], [losses.mean()])


def check_comparison(case, actual):
    reduced = fit_without(case, "g")
    assert_matches(case.result.update(". ~ . - g").predict(case.data), reduced.predict(case.data))
    for fit, params in zip((case.result, reduced), actual.data["params"].values(), strict=True):
        if case.solver in ("lwlr", "lattice"):
            assert f"{compute_losses(case, fit.predict(case.data)).mean():.4f}" in actual.as_text()
        else:
            expected = fit.params.filter(regex=r"^(?!s\()")  # the table omits a smooth's basis
            assert_matches(pd.Series(params)[expected.index], expected)


CHECKS = {
    '`missing="impute"`': check_imputation,
    "`family=`": check_poisson_family,
    "fixed effects": check_fixed_effects,
    "`cluster=`": check_clustered_errors,
    "`params`": check_params,
    "`bse`, `conf_int`": check_confidence_limits,
    "`test`": lambda case, actual: assert_wald_test(case, actual, 2),
    "`anova`": check_anova,
    "`aic`": check_aic,
    "`bootstrap`": check_bootstrap,
    "`means`, `pairs`": check_means_and_pairs,
    "`importance`": check_importance,
    "`shapley`": check_shapley,
    "`vif`": check_vif,
    "`influence`": check_influence,
    "`diagnose`": check_diagnosis,
    "confidence intervals": check_confidence_intervals,
    "prediction intervals": check_prediction_intervals,
    "`cross_validate`": check_cross_validation,
    "`compare`, `update`": check_comparison,
}
SUPPORTED_CELLS = [
    (solver, name)
    for solver in BUILT_IN_SOLVERS
    for name, status in read_documented_column(solver).items()
    if status == "yes" and name in CHECKS
]


@cache
def build_case(solver):
    return SolverCase(solver, None)


def test_every_operation_has_a_check():
    unchecked_names = {
        name
        for name, operation in OPERATIONS.items()
        if not operation.__name__.startswith("check_")
    }
    assert unchecked_names == CHECKS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "name"), SUPPORTED_CELLS)
def test_supported_operation_matches_its_reference(solver, name):
    case = build_case(solver)
    CHECKS[name](case, OPERATIONS[name](case))
