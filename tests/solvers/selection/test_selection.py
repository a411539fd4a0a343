"""Stepwise and best subset selection, against R and exhaustive search."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FAMILIES,
    assert_close,
    load_dataset,
    make_glm_data,
    make_regression_data,
    parametrize_r_cases,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.cli.main import cli
from formulareg.solvers.selection import glm_candidates

TERMS = ["x", "z", "g", "h", "x:h", "x:z", "I(x + z)", "I(h == 'u')", "I(z ** 2)", "g:h"]
term_lists = st.lists(st.sampled_from(TERMS), min_size=1, max_size=5, unique=True).map(
    lambda terms: list(dict.fromkeys([*(x for term in terms for x in term.split(":")), *terms]))[:7]
)


def fit_statsmodels_wls(terms, data):
    return smf.wls(f"y ~ {' + '.join(['1', *terms])}", data, weights=data.w).fit()


def is_hierarchical(terms):
    """Return whether every variable of an interaction in `terms` is also a main effect."""
    return all(variable in terms for term in terms for variable in term.split(":"))


@parametrize_r_cases("subsets")
def test_stepwise_and_best_subset_match_r(case):
    data, reference = load_dataset(case["data"]), case["expect"]
    for direction, criterion in [("backward", "aic"), ("forward", "bic")]:
        fit = fr.stepwise(case["formula"], data, direction=direction, criterion=criterion)
        expected = reference[f"{direction}_{criterion}"]
        assert set(fit.selected) == set(expected["terms"])
        assert_close([fit.ssr, fit.path["ssr"].iloc[-1], fit.refit().ssr], expected["ssr"])
    if "best_ssr" in reference:
        assert_close(fr.best_subset(case["formula"], data).path["ssr"], reference["best_ssr"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@given(term_lists, st.integers(0, 999))
def test_best_subset_matches_exhaustive_search(terms, seed):
    data, min_ssr_by_df = make_regression_data(60, 3, seed), {}
    subsets = (subset for size in range(len(terms) + 1) for subset in combinations(terms, size))
    models = [fit_statsmodels_wls(subset, data) for subset in subsets if is_hierarchical(subset)]
    for model in models:
        min_ssr_by_df[model.df_model] = min(min_ssr_by_df.get(model.df_model, np.inf), model.ssr)
    fit = fr.best_subset(f"y ~ {' + '.join(terms)}", data, weights="w")
    assert list(fit.path.index) == sorted(min_ssr_by_df)[1:]
    assert_close(fit.path["ssr"], [min_ssr_by_df[size] for size in fit.path.index], 1e-7)
    assert_close(
        [fit.refit().bic, fit.solution.bic.min()], min(model.bic for model in models), 1e-7
    )
    assert_close(fit.fittedvalues, fit.refit().fittedvalues, 1e-7, 1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@given(term_lists, st.integers(0, 999))
def test_stepwise_result_is_local_aic_minimum(terms, seed):
    data = make_regression_data(60, 3, seed)
    fit = fr.stepwise(f"y ~ {' + '.join(terms)}", data, weights="w", criterion="aic")
    selected_terms = [
        term
        for term in terms
        if fr.ols(fit.formula, data).term(term) in map(fit.term, fit.selected)
    ]
    assert is_hierarchical(selected_terms)
    assert_close(
        aic := fit_statsmodels_wls(selected_terms, data).aic, fit.path["aic"].iloc[-1], 1e-7
    )
    for neighbor_terms in filter(is_hierarchical, (set(selected_terms) ^ {term} for term in terms)):
        assert fit_statsmodels_wls(neighbor_terms, data).aic > aic - 1e-6


def test_best_subset_with_many_terms_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 11)) + rng.normal(size=(40, 1))
    y = x[:, :4].sum(axis=1) + 3 * rng.normal(size=40)
    fit = fr.best_subset(
        "y ~ 0 + .", {"y": y, **{f"x{j}": x[:, j] for j in range(11)}}, keep=["x9"]
    )
    subsets = [
        [[9, *column_indices] for column_indices in combinations(set(range(11)) - {9}, k)]
        for k in range(11)
    ]
    expected = [
        min(np.linalg.lstsq(x[:, column_indices], y)[1][0] for column_indices in same_size_subsets)
        for same_size_subsets in subsets
    ]
    assert_close(fit.path["ssr"], expected)


@pytest.mark.parametrize("solver", ["stepwise", "best_subset"])
def test_cross_validation_repeats_search_in_each_fold(solver, tmp_path):
    data = make_regression_data(80, 3, 1).assign(fold=lambda d: d.index % 4)
    formula, ssr_by_size = "y ~ x + z + w + firm", np.zeros(4)
    fit = fr.fit(formula, write_parquet_parts(data, tmp_path), solver, criterion="cv", folds="fold")
    for fold in range(4):
        training, test = data[data.fold != fold], data[data.fold == fold]
        path = fr.fit(formula, training, solver, criterion="cv").path
        for terms in filter(None, path["terms"]):
            residuals = test.y - smf.ols(f"y ~ {' + '.join(terms)}", training).fit().predict(test)
            ssr_by_size[len(terms) - 1] += residuals @ residuals
    assert_close(fit.cv["mse"][1:], ssr_by_size / 80)
    assert len(fit.selected) == fit.cv["mse"].idxmin()


@pytest.mark.parametrize("seed", range(8))
def test_deviance_lower_bounds_skip_fits_without_changing_path(monkeypatch, seed):
    family = ["binomial", "poisson"][seed % 2]
    data = make_glm_data(family, seed, row_count=100 + 40 * seed)
    formula = f"y ~ {int(seed != 5)} + x * z + g + h + I(x + z) + sin(w) + cos(x) + offset(z / 9)"
    settings = {"criterion": "aic", "direction": ["both", "forward"][seed // 6], "family": family}

    def run_stepwise():
        with patch.object(
            glm_candidates, "maximize_likelihood", wraps=glm_candidates.maximize_likelihood
        ) as spy:
            fit = fr.stepwise(formula, data, weights="w" if seed % 3 else None, **settings)
        return fit.solution.term_masks, spy.call_count

    actual, pruned_fit_count = run_stepwise()
    monkeypatch.setattr(glm_candidates.Family, "has_canonical_link", False)
    expected, unpruned_fit_count = run_stepwise()
    assert np.array_equal(actual, expected)
    assert pruned_fit_count < unpruned_fit_count


def test_glm_stepwise_selects_by_likelihood():
    data = make_glm_data("poisson")
    fit = fr.stepwise("y ~ x + z + h + g + w", data, family="poisson")
    assert fit.selected == ["x", "z", "h"]
    expected = smf.glm("y ~ x + z + h", data, family=FAMILIES["poisson", "log"]).fit()
    assert_close([fit.path["aic"].iloc[-1], fit.refit().aic], expected.aic)
    assert_close(fit.predict(data), expected.fittedvalues, 1e-6)


def test_refit_keeps_rows_and_adds_post_selection_note():
    data = make_regression_data(200, 3, 0).assign(
        noise=lambda d: np.where(d.index % 9, np.cos(d.index), np.nan)
    )
    refit = fr.stepwise("y ~ x + z + noise | g", data).refit(cov_type="HC1")
    assert (refit.formula, refit.nobs) == ("y ~ x + z | g", data.noise.count())
    assert "p-values are too small" in refit.notes[-1]


def test_too_many_terms_raise_data_error():
    rng = np.random.default_rng(0)
    data = {f"x{j}": rng.normal(size=40) for j in range(60)}
    with pytest.raises(fr.DataError, match='solver="stepwise"'):
        fr.best_subset("x0 ~ .", data)
    with pytest.raises(fr.DataError, match='direction="forward"'):
        fr.stepwise("x0 ~ .", data)
    assert len(fr.stepwise("x0 ~ .", data, direction="forward", criterion="aic").selected) < 20


def test_repl_continues_from_stepwise_result():
    script = (
        "Sales ~ TV * Radio + Newspaper\nstep criterion=aic\nadd Newspaper\nbootstrap draws=20\n"
    )
    cli_result = CliRunner().invoke(cli, ["repl", "marketing"], input=script)
    assert cli_result.exit_code == 0
    assert all(
        text in cli_result.output
        for text in ("chosen by stepwise", "Nested F test", "20 bootstrap samples")
    )
