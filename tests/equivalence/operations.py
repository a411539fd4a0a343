"""The operations on which equivalent models must agree, and the comparison of their results."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import formulareg as fr

DRAW_COUNT = 4


@dataclass
class ModelVariant:
    """One of two equivalent forms of a model.

    Attributes
    ----------
    fit : object
        The result, or the `FormulaRegError` that fitting raised.
    data : object
        The training data, as any source that `fr.fit` accepts.
    new_data : DataFrame
        The rows to predict and score.
    """

    fit: object
    data: object
    new_data: object


def select_common_terms(table):
    """Return the rows of `table` for the terms in `x`, `z` and `h`, which all variants share."""
    # lstrip removes the prefixes "I(", "poly(", "s(" and "is.na(".
    return table[[label.lstrip("(Ipolys.na")[0] in "xzh" for label in table.index]]


def select_variance_component(variant):
    """Return the residual's row or else the first intercept's, which do not depend on units of x."""
    table = variant.fit.variance_components
    return table.iloc[-1 if "Residual" in table.index else 0, 1:]


def compute_anova(variant):
    table = select_common_terms(variant.fit.anova(2))
    return table.filter(["df", "F" if "F" in table else "chi2", "pvalue"])


def compute_diagnostics(variant):
    names = ("multicollinearity", "normality", "overdispersion", "excess zeros", "influence")
    return pd.Series(
        {check.name: check.value for check in variant.fit.diagnose().checks if check.name in names}
    )


def predict_unseen(variant):
    has_level = "g" in variant.fit.predictors
    return variant.fit.predict(
        variant.new_data.assign(**{"g" if has_level else "h": "new"}), unseen="average"
    )


def cross_validate(variant, **options):
    return fr.cross_validate(variant.fit, variant.data, **options).drop(
        columns=["nobs", "left_out", "unseen"]
    )


OPERATIONS = {
    "params": lambda variant: select_common_terms(variant.fit.params),
    "bse": lambda variant: select_common_terms(variant.fit.bse),
    "df_resid": lambda variant: variant.fit.df_resid,
    "anova": compute_anova,
    "test": lambda variant: variant.fit.test("h")[["df", "pvalue"]],
    "slopes": lambda variant: variant.fit.slopes("x"),
    "contrasts": lambda variant: variant.fit.slopes("h"),
    "means": lambda variant: variant.fit.means("h"),
    "pairs": lambda variant: variant.fit.pairs("h"),
    "dunnett": lambda variant: variant.fit.pairs("h", adjust="dunnett"),
    "predict": lambda variant: variant.fit.predict(variant.new_data),
    "confidence": lambda variant: variant.fit.predict(variant.new_data, interval="confidence"),
    "prediction": lambda variant: variant.fit.predict(variant.new_data, interval="prediction"),
    "unseen": predict_unseen,
    "score": lambda variant: variant.fit.score(variant.new_data),
    "cross_validate": lambda variant: cross_validate(variant, folds="fold"),
    "random_folds": lambda variant: cross_validate(variant, folds=3),
    "bootstrap": lambda variant: select_common_terms(variant.fit.bootstrap(DRAW_COUNT)),
    "variance_components": select_variance_component,
    "iv_tests": lambda variant: variant.fit.iv_tests,
    "anderson_rubin": lambda variant: variant.fit.conf_int(method="anderson_rubin"),
    "icc": lambda variant: variant.fit.icc,
    "diagnose": compute_diagnostics,
    "test_outliers": lambda variant: variant.fit.test_outliers().iloc[0],
    "dfbetas": lambda variant: select_common_terms(variant.fit.dfbetas.abs().max()),
    "estimate_boxcox": lambda variant: variant.fit.estimate_boxcox(),
    "residual_tests": lambda variant: [check.value for check in variant.fit.diagnose().checks[:5]],
}


def run_operation(operation, *args):
    """Return `operation(*args)`, or the `FormulaRegError` that it raises."""
    try:
        return operation(*args)
    except fr.FormulaRegError as error:
        return error


def describe_difference(actual, expected, tolerance):
    """Return a text that shows both results if they differ, else None.

    `tolerance` is both relative and absolute, and NaNs compare equal. Two exceptions agree, and a
    `NotAvailableError` on either side skips the comparison.
    """
    exceptions = [result for result in (actual, expected) if isinstance(result, Exception)]
    is_unavailable = any(isinstance(error, fr.NotAvailableError) for error in exceptions)
    if len(exceptions) == 2 or is_unavailable:
        return None
    if not exceptions:
        actual_values, expected_values = np.asarray(actual, float), np.asarray(expected, float)
        if actual_values.shape == expected_values.shape and np.allclose(
            actual_values, expected_values, rtol=tolerance, atol=tolerance, equal_nan=True
        ):
            return None
    return f"{actual}\n  against\n{expected}"


def compare_variants(first, second, excluded=(), tolerance=1e-5):
    """Return {operation name: description} for the `OPERATIONS` on which two variants differ."""
    differences = {
        name: describe_difference(
            run_operation(operation, first), run_operation(operation, second), tolerance
        )
        for name, operation in OPERATIONS.items()
        if name not in excluded
    }
    return {name: description for name, description in differences.items() if description}
