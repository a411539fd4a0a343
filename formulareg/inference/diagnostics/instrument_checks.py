"""The assumption checks of two-stage least squares."""

from functools import cached_property, partial
from typing import override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.instruments.instrument_tests import WEAK_INSTRUMENT_F
from formulareg.estimation.moments import Moments
from formulareg.inference.diagnostics.checks import (
    NOT_SIGNIFICANT_REASON,
    SIGNIFICANCE_LEVEL,
    Check,
)
from formulareg.inference.diagnostics.residual_checks import ResidualChecker
from formulareg.inference.hypothesis.instruments import (
    describe_weak_instruments,
    get_overidentification_name,
)


class InstrumentChecker(ResidualChecker):
    """Checks of the instruments, and of the structural residuals."""

    @cached_property
    @override
    def formula_checker(self) -> None:
        # The residuals are correlated with the endogenous regressors even if the formula is right.
        return None

    @cached_property
    @override
    def variance_moments(self) -> Moments:
        solution = self.fit.linearized_solution
        problem = solution.linearize_problem(self.fit.build_problem("diagnose()"))
        return problem.reduce(partial(_compute_variance_moments, solution))

    def check_instrument_strength(self) -> Check:
        """Compare the smallest conditional first-stage F statistic with `WEAK_INSTRUMENT_F`."""
        tests = self.fit.statistics.instrument_tests
        statistic = float(tests.conditional_statistics.min())
        make_check = partial(Check, "weak instruments", "first-stage F", statistic, None)
        if not tests.weak_labels:
            return make_check(
                "undefined" if np.isnan(statistic) else f"above {WEAK_INSTRUMENT_F:g}"
            )
        finding = describe_weak_instruments(self.fit, 0.05)
        return make_check(f"below {WEAK_INSTRUMENT_F:g}", 1 / statistic, finding)

    def check_overidentification(self) -> Check:
        """Check whether the instruments agree on the coefficients."""
        tests, name = self.fit.statistics.instrument_tests, get_overidentification_name(self.fit)
        make_check = partial(Check, "invalid instruments", name, tests.overidentification_statistic)
        if np.isnan(tests.overidentification_statistic):
            return make_check(
                None, "undefined" if tests.overidentification_df else "just identified"
            )
        if (pvalue := tests.overidentification_pvalue) >= SIGNIFICANCE_LEVEL:
            return make_check(pvalue, NOT_SIGNIFICANT_REASON)
        finding = (
            "The instruments give different estimates. At least one is correlated with the errors, "
            "or the effect differs between the groups that they move."
        )
        return make_check(pvalue, "they disagree", tests.overidentification_statistic, finding)


def _compute_variance_moments(solution: LinearizedSolution, block: Block) -> Moments:
    """Return the moments of the exogenous fit, its square and the squared structural residuals.

    The observed regressors would not do, since they are correlated with the errors.
    """
    fitted = solution.center_block(block)[1]
    weights = 1.0 if block.observation_weights is None else block.observation_weights
    deviations = fitted - solution.moments.means[-1]
    values = np.array([deviations, deviations**2, weights * (block.y - fitted) ** 2])
    counts = None if block.counts is None else block.counts.astype(float)
    return Moments.from_block(Block(values, counts, counts=block.counts))
