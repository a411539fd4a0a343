"""Names from R, statsmodels and scikit-learn either work or raise an error with a hint.

Those that work are compared with statsmodels and scikit-learn.
"""

import re
import traceback

import numpy as np
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import assert_close

import formulareg as fr
from formulareg.cli.session import Session


@pytest.mark.parametrize(
    ("foreign_name", "hint"), [("lm", "ols"), ("loess", "lwlr"), ("elasticnet", "l1_ratio")]
)
def test_foreign_solver_name_raises_with_hint(small, foreign_name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(fr, foreign_name)
    with pytest.raises(fr.SettingError, match=hint):
        fr.fit("y ~ x", small, foreign_name)
    with pytest.raises(fr.SettingError, match=hint):
        Session().execute_line(f"solver {foreign_name}")


@pytest.mark.parametrize(
    ("foreign_name", "hint"),
    [
        ("f_test", r"Use test\("),
        ("t_test", r"Use test\("),
        ("tidy", "coef_table"),
        ("get_robustcov_results", "cov_type="),
    ],
)
def test_foreign_result_attribute_raises_with_hint(small, foreign_name, hint):
    with pytest.raises(fr.NotAvailableError, match=hint):
        getattr(fr.ols("y ~ x", small), foreign_name)


@pytest.mark.parametrize(
    ("foreign_name", "title"),
    [
        ("polr", "Ordinal Logistic"),
        ("oprobit", "Ordinal Probit"),
        ("multinom", "Multinomial"),
        ("MNLogit", "Multinomial"),
        ("zeroinfl", "Zero-Inflated Poisson"),
        ("zinb", "Zero-Inflated Negative Binomial"),
        ("hurdle", "Hurdle Poisson"),
    ],
)
def test_hinted_options_fit_foreign_model(data, foreign_name, title):
    with pytest.raises(fr.NotAvailableError) as exc_info:
        getattr(fr, foreign_name)
    options = dict(re.findall(r'(\w+)="([^"]*)"', str(exc_info.value)))
    counts = np.random.default_rng(0).choice([0, 0, 1, 2, 5], len(data))
    assert str(fr.glm("y ~ x", data.assign(y=counts), **options).summary()).startswith(title)


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("ordinal", "influence", "not computed for an ordinal"),
        ("multinomial", "resid_pearson", "not computed for an ordinal"),
        ("multinomial", "to_statsmodels", "one equation"),
        ("poisson", "thresholds", 'family="ordinal"'),
    ],
)
def test_member_of_another_family_raises_with_reason(data, family, name, reason):
    fit = fr.glm("y ~ x", data.assign(y=np.arange(len(data)) % 3), family=family)
    with pytest.raises(fr.NotAvailableError, match=reason):
        getattr(fit, name)


def test_foreign_keyword_raises_with_hint(small):
    for function in (fr.ols, fr.fit):
        with pytest.raises(fr.SettingError, match="cluster="):
            function("y ~ x", small, cov_kwds={"groups": small.g})


def test_repl_function_call_raises_with_command_hint():
    session = Session()
    session.execute_line("use marketing")
    session.execute_line("Sales ~ TV")
    with pytest.raises(fr.FormulaRegError, match="summary m1"):
        session.execute_line("summary(m1)")


def test_cov_type_accepts_lowercase(data):
    expected = smf.ols("y ~ x + z", data).fit(cov_type="HC3").bse
    assert_close(fr.ols("y ~ x + z", data, cov_type="hc3").bse, expected)
    assert_close(fr.ols("y ~ x + z", data).update(cov_type="hc3").bse, expected)


def test_leave_one_out_mse_matches_sklearn(data):
    sample = data[:40]
    predictions = cross_val_predict(Ridge(0), sample[["x", "z"]], sample.y, cv=LeaveOneOut())
    expected = np.mean((sample.y - predictions) ** 2)
    assert_close(fr.cross_validate("y ~ x + z", sample, folds="loo")["mse"], expected)
    assert_close(
        fr.ridge("y ~ x + z", sample, alphas=[2e-12, 1e-12], folds="loo").cv["mse"], expected, 1e-7
    )


def test_update_preserves_unspecified_options(data):
    fit = fr.ols("y ~ x", data, weights="w", cov_type="HC1").update(". ~ . + z")
    assert_close(fit.bse, smf.wls("y ~ x + z", data, weights=data.w).fit(cov_type="HC1").bse)


def test_traceback_appends_no_suggestion_to_hint():
    with pytest.raises(fr.NotAvailableError) as exc_info:
        fr.lm  # noqa: B018
    assert traceback.format_exception_only(exc_info.value)[-1].endswith("Use ols.\n")


@pytest.mark.parametrize(
    ("foreign_name", "model"),
    [
        ("coxph", "Cox proportional hazards"),
        ("survreg", "parametric survival"),
        ("nls", "Nonlinear least squares"),
        ("clmm", "Ordinal regression with random effects"),
    ],
)
def test_unsupported_model_is_named(small, foreign_name, model):
    for run in (
        lambda: getattr(fr, foreign_name),
        lambda: fr.fit("y ~ x", small, foreign_name),
        lambda: Session().execute_line(f"{foreign_name}(y ~ x)"),
    ):
        with pytest.raises(fr.FormulaRegError, match=f"{model}.*not supported"):
            run()


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        ("Surv(y, z) ~ x", "Survival models are not supported"),
        ("y ~ x + strata(g)", "Cox model"),
        ("y ~ x + frailty(g)", "survival model"),
        ("y ~ x + cluster(g)", 'cluster="id"'),
    ],
)
def test_survival_term_is_explained(small, formula, hint):
    with pytest.raises(fr.FormulaError, match=hint):
        fr.ols(formula, small)


@pytest.mark.parametrize("function", ["rcs", "lsp", "pol", "catg", "pspline", "lo", "ti"])
def test_suggested_term_can_be_fitted(data, function):
    data = data.assign(x=np.arange(len(data)) % 30)
    with pytest.raises(fr.FormulaError) as exc_info:
        fr.ols(f"y ~ {function}(x)", data)
    term = re.search(r"write (\w+\(.*?\)+)", str(exc_info.value))[1]
    solver = "gam" if 'solver="gam"' in str(exc_info.value) else "ols"
    assert fr.fit(f"y ~ {term}", data, solver).nobs == len(data)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("Error(g)", "y ~ x + (1 | g)."),
        ("Error(g/h)", "y ~ x + (1 | g/h)."),
        ("Error(g + h)", "y ~ x + (1 | g) + (1 | h)."),
        ("Error(g/(h + z))", "y ~ x + (1 | g) + (1 | g:h) + (1 | g:z)."),
        ("(1 | g)", "(1 | g)"),
    ],
)
def test_random_term_names_the_mixed_model_and_no_substitute(data, term, expected):
    with pytest.raises(fr.FormulaError, match=r"(?s)mixed model.*mixed") as exc_info:
        fr.ols(f"y ~ x + {term}", data)
    assert expected in str(exc_info.value)
    assert not re.search(r"factor\(|I\(|gam", str(exc_info.value))


def test_glmer_and_its_node_count_have_equivalents():
    with pytest.raises(fr.FormulaRegError, match=r'use mixed.*family="binomial"'):
        fr.glmer  # noqa: B018
    with pytest.raises(fr.SettingError, match="Use quadrature="):
        fr.mixed("y ~ week + (1 | ID)", "MASS::bacteria", "binomial", nAGQ=9)


@pytest.mark.parametrize("term", ["s(x, 4)", "s(x, df=4)"])
def test_smooth_with_fixed_df_suggests_a_natural_spline(data, term):
    with pytest.raises(fr.FormulaError, match=r"k is an upper bound.*ns\(x, df=4\)"):
        fr.gam(f"y ~ {term}", data)


def test_nvmax_error_names_the_path(small):
    with pytest.raises(fr.SettingError, match=r"Omit it.*path lists"):
        fr.best_subset("y ~ x", small, nvmax=7)


def test_unknown_keyword_error_lists_every_option(small):
    with pytest.raises(fr.SettingError, match=r"'folds' or 'seed'\.$"):
        fr.best_subset("y ~ x", small, zzz=7)
