"""Equivalent forms of a model give the same results, so each form is the oracle for the other.

Each test draws problems from `cases.py` and compares the operations of `operations.py` between two
forms. The operations that a test excludes are explained in docs/equivalence.md, under Exceptions.
Set `EQUIVALENCE_CASES=10000` for a longer run, and `EQUIVALENCE_SOLVER=mixed` for one solver.
"""

import os
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from cases import CATEGORICAL_FAMILIES, METHODS, draw_case, draw_choice, has_equations
from operations import (
    DRAW_COUNT,
    OPERATIONS,
    ModelVariant,
    compare_variants,
    describe_difference,
    run_operation,
)
from support import write_parquet_parts

import formulareg as fr
from formulareg.sklearn import FormulaClassifier, FormulaRegressor
from formulareg.solvers import BUILT_IN_SOLVERS

PAIR_COUNT = 15  # the number of tests that use the rng fixture
SEEDS = range(int(os.environ.get("EQUIVALENCE_CASES", 300)) // PAIR_COUNT)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")]

ROW_ORDER_OPERATIONS = {"random_folds", "bootstrap"}
COVARIANCE_OPERATIONS = {
    "bse",
    "anova",
    "test",
    "slopes",
    "contrasts",
    "means",
    "pairs",
    "dunnett",
    "confidence",
    "iv_tests",
    "anderson_rubin",
}
ROW_DIAGNOSTICS = {"diagnose", "test_outliers", "dfbetas"}
SHRINKAGE_SOLVERS = ("ridge", "lasso", "stagewise", "pcr", "pls")
SELECTION_SOLVERS = ("stepwise", "best_subset")
IN_MEMORY_SOLVERS = ("lad", "huber", "minimax", "lwlr", "lattice")


@pytest.fixture(params=SEEDS)
def rng(request):
    """Return a generator that is seeded by the parameter and the name of the test."""
    return np.random.default_rng([request.param, *request.node.originalname.encode()])


def is_any_method(solver, settings):
    return True


def is_plain_glm(solver, settings):
    return solver in ("ols", "glm") and not has_equations(settings)


def select_new_rows(data):
    """Return up to 25 complete rows from levels of `g` that have more than 4 complete rows."""
    is_common = data.dropna().groupby("g").g.transform("size") > 4
    return data.loc[is_common.index[is_common][:25]]


def build_variant(case, new_data=None):
    new_data = select_new_rows(case.data) if new_data is None else new_data
    return ModelVariant(run_operation(case.fit), case.data, new_data)


def assert_equivalent(case, first, second, excluded=(), tolerance=1e-5):
    """Assert that two variants agree on all operations not in `excluded`, or fail alike to fit."""
    if isinstance(first.fit, Exception) or isinstance(second.fit, Exception):
        assert type(first.fit) is type(second.fit), f"{case}: {first.fit} against {second.fit}"
        return
    if case.solver == "mixed":
        tolerance = max(tolerance, 1e-4)  # the convergence tolerance of the variances
    if case.solver in ("gam", "lattice", "grid") or case.settings.get("link"):
        # These fits agree only to within their convergence tolerance.
        tolerance = max(tolerance, 2e-3 if case.solver != "glm" else 1e-4)
    differences = compare_variants(first, second, excluded, tolerance)
    assert not differences, f"{list(differences)} {case}\n" + "\n\n".join(differences.values())


def assert_results_match(case, actual, expected, tolerance=1e-5):
    difference = describe_difference(actual, expected, tolerance)
    assert difference is None, f"{case}\n{difference}"


def test_methods_cover_every_solver():
    assert {solver for solver, _ in METHODS} == set(BUILT_IN_SOLVERS)


def test_fixed_effects_equal_dummy_variables(rng):
    def can_absorb(solver, settings):
        if solver in ("gam", *SHRINKAGE_SOLVERS, *SELECTION_SOLVERS):
            return "family" not in settings
        return is_plain_glm(solver, settings) and "firth" not in settings

    case, factors = draw_case(rng, can_absorb), draw_choice(rng, [["g"], ["g"], ["g", "period"]])
    dummies = [f"C({factor})" for factor in factors]
    if has_slopes := rng.random() < 0.3:
        factors, dummies = ["g[t]", *factors[1:]], [*dummies, "C(g):t"]
    dummy_case = case.replace(terms=[*case.terms, *dummies])
    if case.solver in SHRINKAGE_SOLVERS:
        dummy_case = dummy_case.with_options(penalty_weights=dict.fromkeys(dummies, 0))
    if case.solver in SELECTION_SOLVERS:
        dummy_case = dummy_case.with_options(keep=dummies)
    if case.has_setting("bias_correction"):  # factors as terms are never corrected
        case = case.with_options(bias_correction=False)
    first = build_variant(case.replace(absorbed_effects=" + ".join(factors)))
    second = build_variant(dummy_case)
    excluded = {"residual_tests"}
    if has_slopes:
        excluded |= {"means", "diagnose"}
        # A level may have no slope to average, or a slope that separates its training rows.
        if case.family == "binomial" or case.data.groupby("g").size().min() < 5:
            excluded |= {"unseen", "random_folds", "cross_validate"}
    if not isinstance(first.fit, Exception):
        omits_rows = first.fit.nobs < second.fit.nobs
        is_nested = case.options.get("cluster") in ("g", ["firm", "period"])
        if "cluster" in case.options or case.options.get("cov_type") == "HC1":
            excluded |= COVARIANCE_OPERATIONS if omits_rows or is_nested else set()
        elif omits_rows and getattr(first.fit, "cov_type", None) == "HC1":
            excluded |= COVARIANCE_OPERATIONS
        excluded |= ROW_DIAGNOSTICS if omits_rows else set()
    assert_equivalent(case, first, second, excluded)


def draw_binomial_counts(rng):
    """Draw a binomial case with trials `n`, successes `s`, failures `f` and proportion `y`."""
    case = draw_case(rng, lambda solver, settings: settings.get("family") == "binomial")
    data, trials = case.data, case.data["count"] + 1
    is_separated = data.groupby("g").y.transform("sum") * data.groupby("h").y.transform("sum") == 0
    successes = rng.binomial(trials, 0.2 + 0.5 * data.y) * ~is_separated
    data = data.assign(n=trials, s=successes, f=trials - successes, y=successes / trials)
    return case.replace(data=data).with_options(weights=None)


def test_binomial_counts_equal_weighted_proportions(rng):
    case = draw_binomial_counts(rng)
    count_case = case.replace(response="cbind(s, f)")
    proportion_case = case.with_options(weights="n")
    assert_equivalent(case, build_variant(count_case), build_variant(proportion_case))


def test_binomial_counts_equal_bernoulli_trials(rng):
    case = draw_binomial_counts(rng)
    case = case.replace(options={}, terms=[term.replace("poly(z, 2)", "z") for term in case.terms])
    if case.solver == "stepwise":  # BIC depends on the number of rows
        case = case.with_options(criterion="aic")
    if case.solver == "gam":  # the knots are quantiles, which depend on the repeated rows
        case = case.replace(terms=["x" if term.startswith("s(") else term for term in case.terms])
    trials = case.data.loc[case.data.index.repeat(case.data.n)]
    trials = trials.assign(y=1.0 * (trials.groupby(level=0).cumcount() < trials.s))
    new_data = select_new_rows(case.data)
    first = build_variant(case.replace(response="cbind(s, f)"), new_data)
    second = build_variant(case.replace(data=trials), new_data)
    excluded = {
        "df_resid",
        "score",
        "cross_validate",
        "residual_tests",
        *ROW_DIAGNOSTICS,
        *ROW_ORDER_OPERATIONS,
    }
    assert_equivalent(case, first, second, excluded)
    if not isinstance(first.fit, Exception):
        metrics = ["log_loss", "brier", "auc"]
        expected = second.fit.score(trials.loc[new_data.index])[metrics]
        assert_results_match(case, first.fit.score(new_data)[metrics], expected, 1e-4)


def drop_time_options(case):
    """Return `case` without HAC options, because repeated rows would have duplicate times."""
    if "time" not in case.options:
        return case
    return case.with_options(time=None, panel=None, maxlags=None, cov_type=None)


def test_frequency_weights_equal_repeated_rows(rng):
    case = drop_time_options(draw_case(rng, is_any_method))
    repeated_data = case.data.loc[case.data.index.repeat(case.data["count"])]
    new_data = select_new_rows(case.data)
    first = build_variant(case.with_options(freq_weights="count"), new_data)
    second = build_variant(case.replace(data=repeated_data), new_data)
    assert_equivalent(case, first, second, {"score"})
    if not isinstance(first.fit, Exception):
        expected = second.fit.score(repeated_data.loc[new_data.index])
        assert_results_match(case, first.fit.score(new_data), expected, 2e-3)


def get_flat_params(fit):
    return fit.coef_table()["coef"] if isinstance(fit, fr.MultiEquationResult) else fit.params


def test_bootstrap_draw_equals_repeated_rows(rng):
    case = drop_time_options(
        draw_case(rng, lambda solver, _: solver not in ("lwlr", "lattice", "gam", "mixed"))
    )
    # Draws reuse the design of the full fit, so exclude stateful transforms and imputation.
    case = case.replace(
        data=case.data.dropna(), terms=[term for term in case.terms if "poly" not in term]
    )
    cluster = draw_choice(rng, [None, "firm"]) if case.has_setting("cluster") else None
    case = case.with_options(cluster=cluster, cov_type=None)
    unit_codes = (
        pd.factorize(case.data[cluster], sort=True)[0] if cluster else np.arange(len(case.data))
    )
    estimates = []
    for draw_index in range(DRAW_COUNT):
        sampled_units = np.random.default_rng([0, draw_index]).integers(
            0, unit_codes.max() + 1, unit_codes.max() + 1
        )
        row_indices = np.arange(len(unit_codes)).repeat(
            np.bincount(sampled_units, minlength=len(sampled_units))[unit_codes]
        )
        estimates.append(get_flat_params(case.fit(case.data.iloc[row_indices])))
    fit, estimates = case.fit(), pd.DataFrame(estimates)
    expected = estimates.std(skipna=False).where(get_flat_params(fit).notna())
    assert_results_match(
        case, fit.bootstrap(DRAW_COUNT)["se"], expected, 2e-3 if case.solver == "grid" else 1e-4
    )


def test_by_group_fit_equals_separate_fits(rng):
    case = draw_case(rng, is_any_method).with_options(missing=None)
    # The groups share one design, so exclude stateful transforms.
    case = case.replace(
        terms=[term.replace("s(x, k=4)", "x") for term in case.terms if "poly" not in term]
    )
    if (
        is_plain_glm(case.solver, case.settings)
        and rng.random() < 0.3
        and case.family in ("gaussian", "poisson")
    ):
        case = case.replace(absorbed_effects="g")
    site = draw_choice(rng, "AB")
    grouped_fit = case.with_options(by="site").fit()
    group_case = case.replace(data=case.data[case.data.site == site])
    second = build_variant(group_case)
    if isinstance(second.fit, Exception):
        assert site not in list(grouped_fit)
        return
    assert_equivalent(
        case, ModelVariant(grouped_fit[site], group_case.data, second.new_data), second
    )
    assert_results_match(
        case, grouped_fit.predict(second.new_data), second.fit.predict(second.new_data), 2e-3
    )


def test_refit_equals_fit_of_selected_terms(rng):
    case = draw_case(rng, lambda solver, _: solver in SELECTION_SOLVERS)
    search, data = case.fit(), case.data
    refit, new_data = search.refit(), select_new_rows(data)
    assert_results_match(case, refit.params, search.params[refit.params.index])
    assert_results_match(case, refit.fittedvalues, search.fittedvalues)
    assert [refit.term(name) for name in search.selected] == search.selected
    # Resampling a refit repeats the search, so it must match resampling the search itself.
    excluded = OPERATIONS.keys() - {"cross_validate", "random_folds"}
    assert_equivalent(
        case, ModelVariant(refit, data, new_data), ModelVariant(search, data, new_data), excluded
    )
    expected = search.bootstrap(DRAW_COUNT).loc[refit.params.index]
    assert_results_match(case, refit.bootstrap(DRAW_COUNT), expected)
    if "missing" not in case.options:
        direct_case = case.replace(
            solver="ols", settings={}, terms=search.selected, data=data.loc[refit.resid.index]
        )
        if case.family != "gaussian":
            direct_case = direct_case.replace(solver="glm", settings={"family": case.family})
        excluded = {"cross_validate", *ROW_ORDER_OPERATIONS}
        assert_equivalent(
            case,
            ModelVariant(refit, data, new_data),
            build_variant(direct_case, new_data),
            excluded,
        )


def compute_fold_error(case, fit, held_out):
    """Return [weighted sum of squared errors, total weight] over the predictable held-out rows."""
    predictions = fit.predict(held_out, unseen="average").dropna()
    rows = held_out.loc[predictions.index]
    weights = rows[case.options["weights"]] if "weights" in case.options else np.ones(len(rows))
    return np.array([(rows.y - predictions) ** 2 @ weights, weights.sum()])


def test_fold_error_equals_error_of_fit_on_training_rows(rng):
    case = drop_time_options(
        draw_case(
            rng,
            lambda solver, settings: (
                settings.get("family") not in ("binomial", "quasibinomial", *CATEGORICAL_FAMILIES)
            ),
        )
    )
    if (
        case.solver in ("ols", *SHRINKAGE_SOLVERS)
        and case.family == "gaussian"
        and rng.random() < 0.6
    ):
        case = case.replace(absorbed_effects="g")
    data = case.data.assign(outer=rng.permutation(len(case.data)) % 3)
    # Drop small levels: cross-validation predicts a level with a single training row, but
    # `predict` does not.
    level_sizes = data.dropna().groupby("g").g.transform("size")
    data = data[level_sizes.reindex(data.index, fill_value=9) > 8]
    folds = [(data[data.outer != k], data[data.outer == k]) for k in range(3)]
    squared_error, total_weight = sum(
        compute_fold_error(case, case.fit(train), test) for train, test in folds
    )
    actual = fr.cross_validate(case.fit(data), data, folds="outer")["mse"].iloc[0]
    assert_results_match(case, actual, squared_error / total_weight)
    if (
        "alphas" in case.settings
        and "missing" not in case.options
        and "poly(z, 2)" not in case.terms
    ):
        folds = [(data[data.fold != k], data[data.fold == k]) for k in range(3)]
        for alpha, actual in case.fit(data).cv["mse"].items():
            fixed_alpha_case = case.replace(settings={"alpha": alpha})
            squared_error, total_weight = sum(
                compute_fold_error(case, fixed_alpha_case.fit(train), test) for train, test in folds
            )
            assert_results_match(case, actual, squared_error / total_weight)


def test_gaussian_glm_equals_least_squares(rng):
    case = draw_case(rng, lambda solver, _: solver == "ols").replace(instruments="")
    case = case.replace(absorbed_effects=draw_choice(rng, ["", "g", "g + period"]))
    glm_case = case.replace(solver="glm", settings={"family": "gaussian"})
    assert_equivalent(
        case,
        build_variant(glm_case),
        build_variant(case),
        {"cross_validate", "random_folds", "score"},
    )


def test_gam_without_smooths_equals_glm(rng):
    def has_gam_form(solver, settings):
        return solver == "glm" and not has_equations(settings) and "firth" not in settings

    case = draw_case(rng, has_gam_form)
    case = case.replace(
        options={name: case.options[name] for name in case.options.keys() & {"weights", "missing"}}
    )
    if case.family == "binomial":
        case = case.with_options(weights="count")
    excluded = {"score", "cross_validate", "random_folds"} if case.family == "gaussian" else set()
    assert_equivalent(
        case, build_variant(case.replace(solver="gam")), build_variant(case), excluded
    )


def test_nested_groups_equal_group_and_interaction(rng):
    case = draw_case(rng, lambda solver, _: solver == "mixed")
    first, second = (
        build_variant(case.replace(random_effects=terms))
        for terms in ("(1 | g/period)", "(1 | g) + (1 | g:period)")
    )
    assert_equivalent(case, first, second)


def test_streamed_and_saved_fits_equal_in_memory_fit(rng, tmp_path):
    case = draw_case(rng, is_any_method)
    if (
        is_plain_glm(case.solver, case.settings)
        and case.family in ("gaussian", "poisson")
        and rng.random() < 0.5
    ):
        case = case.replace(absorbed_effects="g")
    expected = build_variant(case)
    source_type = (
        "saved"
        if case.solver in IN_MEMORY_SOLVERS
        else draw_choice(rng, ["files", "files", "saved", "dask"])
    )
    if source_type == "saved":
        expected.fit.save(tmp_path / "model.json")
        actual = ModelVariant(fr.load(tmp_path / "model.json"), case.data, expected.new_data)
        assert_equivalent(case, actual, expected, tolerance=1e-12)
        return
    source = (
        write_parquet_parts(case.data, tmp_path)
        if source_type == "files"
        else dd.from_pandas(case.data, 2)
    )
    # Streamed passes are slow, above all on Dask, so each case runs a random subset of operations.
    excluded = rng.permutation(list(OPERATIONS))[3 if source_type == "dask" else 8 :]
    assert_equivalent(
        case, ModelVariant(case.fit(source), source, expected.new_data), expected, excluded
    )


def test_statsmodels_export_equals_fit(rng):
    case = draw_case(rng, is_plain_glm).replace(instruments="")
    case = case.replace(terms=[*case.terms, *draw_choice(rng, [[], ["g"]])])
    variant = build_variant(case)
    if isinstance(fit := variant.fit, Exception):
        return
    if fit.solution.separation is not None or fit.cov_type == "CR2":
        with pytest.raises(fr.NotAvailableError, match=r"separation|CR2"):
            fit.to_statsmodels()
        return
    exported = pickle.loads(pickle.dumps(fit.to_statsmodels()))
    labels = exported.params.index
    for name in ("params", "bse", "pvalues"):
        assert_results_match(case, getattr(exported, name), getattr(fit, name)[labels])
    for name in ("llf", "aic", "df_resid", "scale"):
        assert_results_match(case, getattr(exported, name), getattr(fit, name))
    assert_results_match(case, exported.conf_int(), fit.conf_int().loc[labels])
    assert_results_match(case, exported.predict(case.data), fit.predict(case.data))
    # statsmodels' optimizer ignores the domain of the link, and has no Firth penalty.
    if not case.settings.keys() & {"link", "firth"}:
        assert_results_match(case, exported.model.fit().params, fit.params[labels], 1e-3)
    if fit.bse[labels].notna().all() and case.solver == "ols":
        actual = exported.get_prediction(variant.new_data).conf_int()
        expected = fit.predict(variant.new_data, interval="confidence")[["lower", "upper"]]
        assert_results_match(case, actual[expected.lower.notna()], expected.dropna())


def test_sklearn_estimators_equal_fit(rng):
    case = draw_case(rng, is_any_method)
    case = case.replace(
        options={name: case.options[name] for name in case.options.keys() & {"weights"}}
    )
    is_categorical = case.family in CATEGORICAL_FAMILIES
    estimator_class = (
        FormulaClassifier if case.family == "binomial" or is_categorical else FormulaRegressor
    )
    estimator = estimator_class(case.formula, case.solver, **case.settings)
    weights = case.data.get(case.options.get("weights"))
    variant = build_variant(case)

    def predict_by_estimator():
        estimator.fit(case.data.drop(columns="y"), case.data.y, weights)
        if case.family == "binomial":
            return estimator.predict_proba(variant.new_data)[:, 1]
        return (estimator.predict_proba if is_categorical else estimator.predict)(variant.new_data)

    expected = (
        variant.fit if isinstance(variant.fit, Exception) else variant.fit.predict(variant.new_data)
    )
    assert_results_match(case, run_operation(predict_by_estimator), expected, 1e-9)


def test_fit_is_invariant_to_level_names_contrasts_scale_and_row_order(rng):
    case = draw_case(rng, is_any_method)
    if is_plain_glm(case.solver, case.settings) and case.family in ("gaussian", "poisson"):
        case = draw_choice(
            rng, [case, case.replace(absorbed_effects="g"), case.replace(terms=[*case.terms, "g"])]
        )
    is_penalized = case.solver in SHRINKAGE_SOLVERS and not case.settings.get("grouped")
    level_mapping = {
        level: f"n{code:02d}" for code, level in enumerate(rng.permutation(case.data.g.unique()))
    }
    # A per-column penalty depends on the reference level, so those fits keep the coding of h.
    contrast = draw_choice(
        rng, ["Treatment"] if is_penalized else ["Treatment('v')", "Sum", "Helmert"]
    )
    scale = 1.0 if case.solver == "lwlr" else draw_choice(rng, [1e-3, 1e4])

    def recode_data(data):
        return data.assign(g=data.g.map(level_mapping), x=data.x * scale, firm=-data.firm)

    terms = [term.replace("h", f"C(h, {contrast})") for term in case.terms]
    recoded_case = case.replace(
        terms=terms, data=recode_data(case.data).sample(frac=1, random_state=rng)
    )
    expected = build_variant(case)
    actual = build_variant(recoded_case, recode_data(expected.new_data))
    excluded = {"params", "bse", "anova", "slopes", "dfbetas", "residual_tests"}
    excluded |= ROW_ORDER_OPERATIONS
    excluded |= {"contrasts", "means", "pairs", "dunnett"} if "'v'" in contrast else set()
    excluded |= (
        {"prediction"} if case.solver not in ("ols", "glm", "gam", "mixed", "lwlr") else set()
    )
    has_satterthwaite_df = case.solver == "mixed" and case.family == "gaussian"
    if has_satterthwaite_df:  # the denominator df of a joint test depend on the coding
        excluded.add("test")
        assert_results_match(case, actual.fit.anova(2)["F"], expected.fit.anova(2)["F"], 1e-4)
    assert_equivalent(case, actual, expected, excluded)
    if hasattr(expected.fit, "params"):
        slopes = [variant.fit.slopes("x").filter(["slope", "se"]) for variant in (actual, expected)]
        assert_results_match(case, slopes[0] * scale, slopes[1], 2e-3)
    if hasattr(expected.fit, "anova") and not has_satterthwaite_df:
        assert_results_match(
            case, actual.fit.anova(2)["pvalue"], expected.fit.anova(2)["pvalue"], 2e-3
        )
