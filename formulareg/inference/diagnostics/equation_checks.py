"""Assumption checks of ordinal, multinomial, zero-inflated and hurdle models."""

from functools import cached_property, partial
from itertools import accumulate
from typing import Never, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.survey_weights import has_survey_weights
from formulareg.design.term_columns import Term
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.categorical import CategoricalFamily, Multinomial
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.formula.editing import split_base_and_power
from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.checks import (
    DEVIANCE_FRACTION_THRESHOLD,
    AuxiliaryTest,
    Check,
    find_worst_test,
)
from formulareg.inference.diagnostics.collinearity import check_multicollinearity
from formulareg.inference.diagnostics.score_tests import AddedColumns, ScoreTester
from formulareg.messages import format_count, format_list
from formulareg.model.fit import Fit
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

MIN_EVENTS_PER_SLOPE = 5
_MAX_SQUARED_TERMS = 200


class EquationChecker(AssumptionChecker):
    """Assumption checks of a fit with several equations, which has no leverages or error variance."""

    explained_fraction_threshold = DEVIANCE_FRACTION_THRESHOLD

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        fit.require_training_data("diagnose()")
        self.solution = fit.equation_solution

    @property
    @override
    def formula_checker(self) -> None:
        return None

    @property
    @override
    def variance_moments(self) -> Never:
        self.solution.family.reject_single_predictor()

    @property
    @override
    def fitted_df(self) -> float:
        return len(self.solution.coordinates)

    @override
    def check_outliers(self) -> Never:
        self.solution.family.reject_single_predictor()

    def check_multicollinearity(self) -> Check:
        """Return the check of the part whose largest numeric VIF is highest."""
        checks = [
            check_multicollinearity(fit.statistics.variance_inflation) for fit in self.fit.part_fits
        ]
        return max(checks, key=lambda check: check.value)

    def check_separation(self) -> Check:
        """Check for infinite estimates, other than those of an unnecessary theta or zero part."""
        make_check = partial(Check, "separation", "infinite")
        solution = self.solution
        is_finite = not solution.unbounded_mask[solution.basis.parameter_slices[0]].any()
        # Without zeros a hurdle model is a zero-truncated one, whose zero part is always infinite.
        if solution.family.is_count and is_finite and not count_responses(self.fit)[0]:
            return make_check(0.0, None, "no count is zero")
        for note in solution.notes:
            if note.startswith("Separation"):
                count = float(solution.unbounded_mask.sum())
                finding = f"{note} Merge rare levels, or use likelihood-ratio tests."
                return make_check(count, None, "probability 0 or 1", count, finding)
        return make_check(0.0, None, "none")

    def check_event_counts(self) -> Check:
        """Check that the rarest outcome has `MIN_EVENTS_PER_SLOPE` observations for each slope."""
        make_check = partial(Check, "few events", "events / slope")
        ratios = [
            (event_count / slope_count, event_count, slope_count, description)
            for event_count, slope_count, description in self._list_event_counts()
            if event_count and slope_count
        ]
        if not ratios:
            return make_check(np.nan, None, "no slopes")
        ratio, event_count, slope_count, description = min(ratios)
        if ratio >= MIN_EVENTS_PER_SLOPE:
            return make_check(ratio, None, f"at least {MIN_EVENTS_PER_SLOPE}")
        finding = (
            f"The data has only {format_count(round(event_count), 'observation')} {description}, "
            f"for {format_count(slope_count, 'slope')}, so the estimates may be biased and the Wald "
            "tests unreliable. Use fewer terms, or merge rare levels."
        )
        return make_check(ratio, None, f"below {MIN_EVENTS_PER_SLOPE}", 1 / ratio, finding)

    def _list_event_counts(self) -> list[tuple[float, int, str]]:
        """Return the number of events of each outcome, the slopes that need them, and a description."""
        family, counts = self.solution.family, count_responses(self.fit).tolist()
        slope_counts = [fit.inverse_cholesky.shape[1] for fit in self.solution.part_fits]
        if not isinstance(family, CategoricalFamily):
            return [
                (counts[0], slope_counts[1], "with a count of zero"),
                (counts[1], max(slope_counts), "with a positive count"),
            ]
        if isinstance(family, Multinomial):
            return [
                (count, slope_counts[0], f"of the level {level!r}")
                for count, level in zip(counts, family.levels, strict=True)
            ]
        # All levels share an ordinal model's slopes, so one rare level does no harm.
        description = f"outside the level {family.levels[np.argmax(counts)]!r}"
        return [(sum(counts) - max(counts), slope_counts[0], description)]

    @cached_property
    def _curvature_tests(self) -> list[tuple[int, Term, AuxiliaryTest]]:
        """Each numeric term with its part's index and the Bonferroni-adjusted test of its square."""
        solution, equations = self.solution, self.solution.family.equations
        terms_by_part = [
            [
                term
                for term in part.terms
                if term.kind == "numeric" and fit.kept_mask[term.columns.start]
            ][: max(_MAX_SQUARED_TERMS // len(equations), 1)]
            for part, fit in zip(self.fit.model_spec.parts, solution.part_fits, strict=True)
        ]
        if not (test_count := sum(map(len, terms_by_part))):
            return []
        column_indices = [
            np.array([term.columns.start for term in terms], int) for terms in terms_by_part
        ]
        # For each added coefficient, the index of its part and of its term in that part.
        owners = np.array(
            [
                (equation.part_index, index)
                for equation in equations
                for index in range(len(terms_by_part[equation.part_index]))
            ]
        )
        build_columns = partial(_build_squares, solution, column_indices)
        problem, tests = self.fit.build_problem("diagnose()"), []
        tester = ScoreTester.from_solution(problem, solution, build_columns, len(owners))
        for part_index, terms in enumerate(terms_by_part):
            for index, term in enumerate(terms):
                directions = np.eye(len(owners))[:, (owners == (part_index, index)).all(axis=1)]
                test = tester.build_test(tester.compute_statistics(directions))
                tests.append((part_index, term, test.adjust_pvalue(test_count)))
        return tests

    def list_nonlinear_variables(self, part_index: int) -> list[str]:
        """Return the base variables of the terms of one part whose squares fail their tests."""
        variables = self.fit.model_spec.expanded_terms.variables
        names = (
            split_base_and_power(variables[term.variables[0]])[0]
            for index, term, test in self._curvature_tests
            if index == part_index and test.is_failed(self.explained_fraction_threshold)
        )
        return list(dict.fromkeys(names))

    @override
    def check_nonlinearity(self) -> Check:
        """Test the square of each numeric term, in all the equations of its part at once."""
        check_args, threshold = ("nonlinearity", "quadratic chi2"), DEVIANCE_FRACTION_THRESHOLD
        if not (tests := [test for _, _, test in self._curvature_tests]):
            return Check(*check_args, np.nan, None, "no numeric term")
        finding = " ".join(
            f"The {subject} shows nonlinearity in {format_list(names, limit=4)}."
            for index, subject in enumerate(
                ["count part", "zero part"] if self.fit.family.is_count else ["linear predictor"]
            )
            if (names := self.list_nonlinear_variables(index))
        )
        return tests[find_worst_test(tests, threshold)].build_check(*check_args, finding, threshold)


def count_responses(fit: Fit) -> FloatArray:
    """Return the number of observations of each level, or of zero and of positive counts."""
    design, family = fit.require_training_data("diagnose()").design, fit.equation_solution.family
    # Integer weights of a categorical response count observations, as in a contingency table.
    is_weighted = not (family.is_count or has_survey_weights(design))
    counts = design.reduce_without_columns(partial(_count_block_responses, family, is_weighted))
    return np.asarray(counts, float)


def _count_block_responses(family: MultiEquationFamily, is_weighted: bool, block: Block) -> Array:
    weights = block.weights if is_weighted else block.counts
    if isinstance(family, CategoricalFamily):
        return np.bincount(block.response.astype(int), weights, len(family.levels))
    return np.bincount(block.response > 0, weights, 2)


def _build_squares(
    solution: MultiEquationSolution, column_indices: list[IndexArray], block: Block
) -> list[AddedColumns]:
    """Return for each equation the squares of its part's standardized columns at `column_indices`."""
    squares = []
    for x, fit, indices in zip(
        solution.basis.split_columns(block.values), solution.part_fits, column_indices, strict=True
    ):
        # Without an intercept the origin matters, and the columns are not centered.
        variances = fit.moments.total_cross(fit.is_centered).diagonal() / fit.moments.total_weight
        deviations = x[indices] - fit.group_centers[indices]
        squares.append(deviations**2 / variances[indices, None])
    columns = [squares[equation.part_index] for equation in solution.family.equations]
    starts = accumulate(map(len, columns), initial=0)
    return [
        AddedColumns(index, slice(start, start + len(values)), values)
        for index, (start, values) in enumerate(zip(starts, columns, strict=False))
    ]
