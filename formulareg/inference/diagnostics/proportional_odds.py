"""The test that an ordinal model's slopes are the same at every threshold."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.categorical import Ordinal
from formulareg.inference.diagnostics.checks import DEVIANCE_FRACTION_THRESHOLD, Check
from formulareg.inference.diagnostics.equation_checks import count_responses
from formulareg.inference.diagnostics.score_tests import MAX_LEVELS, AddedColumns, ScoreTester
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray, IndexArray

_MIN_LEVEL_OBSERVATIONS = 10
_MAX_ADDED_COEFFICIENTS = 2000
_MAX_NAMED_TERMS = 10
_TERM_SIGNIFICANCE_LEVEL = 0.05  # family-wise, once the overall test has failed


def check_proportional_odds(fit: Fit) -> Check:
    """Run the score test against slopes that differ by threshold, and name the terms that do.

    No cumulative split is fitted, so a separated one is harmless. Rare levels are merged with their
    neighbors, which leaves the slopes of a correct model unchanged.
    """
    check_args = "proportional odds", "score chi2"
    if not isinstance(fit.family, Ordinal):
        return Check(*check_args, np.nan, None, "not assumed")
    if not (slope_count := fit.equation_solution.df_model):
        return Check(*check_args, np.nan, None, "no slopes")
    problem, level_counts = fit.build_problem("diagnose()"), count_responses(fit)
    max_level_count = min(MAX_LEVELS, 3 + _MAX_ADDED_COEFFICIENTS // slope_count)
    upper_codes = _select_splits(level_counts, max_level_count)
    if (contrast_count := len(upper_codes) - 1) < 1:
        return Check(*check_args, np.nan, None, "two common levels")
    solution = _keep_thresholds(fit.equation_solution, np.cumsum(level_counts > 0)[upper_codes] - 1)
    contrasts = linalg.helmert(len(upper_codes)).T * len(upper_codes) ** 0.5
    added_count = contrast_count * slope_count
    tester = ScoreTester.from_solution(
        problem.with_transform(partial(_merge_levels, upper_codes)),
        solution,
        partial(_build_columns, solution, contrasts),
        added_count,
    )
    if not (statistics := tester.compute_statistics(np.eye(added_count)))[1]:
        return Check(*check_args, np.nan, None, "separation")
    test, finding = tester.build_test(statistics), ""
    if test.is_failed(DEVIANCE_FRACTION_THRESHOLD):
        labels = [term.label for term in _find_violating_terms(fit, tester, contrast_count)]
        subject = f"effects of {format_list(labels)} differ" if labels else "effects differ"
        if len(labels) == 1:
            subject = f"effect of {labels[0]} differs"
        assumption = "odds are not proportional"
        if fit.family.link != "logit":
            assumption = "regression lines are not parallel"
        finding = f"The {assumption}: the {subject} between the thresholds."
    return test.build_check(*check_args, finding, DEVIANCE_FRACTION_THRESHOLD)


def _select_splits(level_counts: FloatArray, max_level_count: int) -> IndexArray:
    """Return the code of the highest level in each merged level except the last."""
    min_count, cumulative_counts = float(_MIN_LEVEL_OBSERVATIONS), level_counts.cumsum()
    if np.count_nonzero(level_counts) > max_level_count:
        min_count = max(min_count, cumulative_counts[-1] / max_level_count)
    codes, previous_count = [], 0.0
    for code, count in enumerate(cumulative_counts):
        if (
            count - previous_count >= min_count
            and cumulative_counts[-1] - count >= _MIN_LEVEL_OBSERVATIONS
        ):
            codes.append(code)
            previous_count = count
    return np.array(codes, int)


def _keep_thresholds(solution: MultiEquationSolution, indices: IndexArray) -> MultiEquationSolution:
    """Return the model of the merged levels, which has the thresholds at `indices`.

    Only its likelihood is valid, and not its covariance.
    """
    slopes, thresholds = np.split(solution.coordinates, [solution.df_model])
    family = Ordinal(link=solution.family.link, levels=tuple(range(len(indices) + 1)))
    return replace(solution, family=family, coordinates=np.append(slopes, thresholds[indices]))


def _merge_levels(upper_codes: IndexArray, block: Block) -> Block:
    codes = np.searchsorted(upper_codes, block.response)
    return replace(block, raw_response=codes.astype(float))


def _build_columns(
    solution: MultiEquationSolution, contrasts: FloatArray, block: Block
) -> list[AddedColumns]:
    """Return the whitened design times the `contrasts` of each row's two thresholds."""
    (x,) = solution.basis.whiten_block(block)
    return [
        AddedColumns(j, slice(None), (contrasts[indices].T[:, None] * x).reshape(-1, len(block)))
        for j, indices in enumerate(solution.family.select_constants(block.response), 1)
    ]


def _find_violating_terms(fit: Fit, tester: ScoreTester, contrast_count: int) -> list[Term]:
    """Select terms forward by their Bonferroni-adjusted tests, and return them in formula order.

    Each is tested given the selected ones, so that a term is not named for its correlation with
    them, and given its margins, so that the coding of factors does not matter.
    """
    terms, part_fit = fit.model_spec.terms, fit.equation_solution.part_fits[0]
    # Row i has the coefficients that give design column i from the whitened columns.
    loadings = part_fit.moments.cross[:-1, :-1] @ part_fit.inverse_cholesky

    def compute_statistics(tested_terms: list[Term]) -> FloatArray:
        mask = np.zeros(len(loadings), bool)
        for term in tested_terms:
            mask[term.columns] = part_fit.kept_mask[term.columns]
        rows = loadings[mask] / np.linalg.norm(loadings[mask], axis=1, keepdims=True)
        return tester.compute_statistics(linalg.block_diag(*[linalg.orth(rows.T)] * contrast_count))

    def rank_term(term: Term) -> tuple[float, float]:
        margins = [
            other
            for other in terms
            if any(set(other.variables) < set(item.variables) for item in (*selected, term))
        ]
        given = [*selected, *margins]
        test = tester.build_test(compute_statistics([*given, term]) - compute_statistics(given))
        return test.pvalue, -test.statistic

    selected: list[Term] = []
    for _ in range(min(len(terms), _MAX_NAMED_TERMS)):
        ranks = [rank_term(term) for term in terms]
        if min(ranks)[0] * len(terms) >= _TERM_SIGNIFICANCE_LEVEL:
            break
        selected.append(terms[ranks.index(min(ranks))])
    return [term for term in terms if term in selected]
