"""The results of penalized, stagewise and gradient descent fits, which have coefficient paths."""

from typing import cast

from formulareg.reporting.render.tables import Cell
from formulareg.results.linear import LinearResult
from formulareg.solvers.solutions import DescentSolution, PenalizedSolution, StagewiseSolution


class PenalizedResult(LinearResult, solution=PenalizedSolution):
    """A fitted ridge, lasso or elastic net model."""

    @property
    def solution(self) -> PenalizedSolution:
        """The solver's output, including the penalty strength."""
        return cast("PenalizedSolution", self._fit.solution)

    @property
    def alpha(self) -> float:
        """The penalty strength of this fit."""
        return self.solution.alpha

    @property
    def alpha_min(self) -> float:
        """The penalty strength with the minimum cross-validated error."""
        return float(self._require_cv_curve().find_rule_values()["alpha_min"])

    @property
    def alpha_1se(self) -> float:
        """The largest penalty strength whose error is within one standard error of the minimum."""
        return float(self._require_cv_curve().find_rule_values()["alpha_1se"])

    @property
    def effective_df(self) -> float:
        """The effective degrees of freedom, excluding the intercept."""
        return self.solution.effective_df

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return super()._get_comparison_statistics() | {"Effective df": self.effective_df}


class StagewiseResult(LinearResult, solution=StagewiseSolution):
    """A fitted forward stagewise regression."""

    @property
    def solution(self) -> StagewiseSolution:
        """The solver's output, including the number of steps."""
        return cast("StagewiseSolution", self._fit.solution)

    @property
    def steps(self) -> int:
        """The number of steps of this fit."""
        return self.solution.steps

    @property
    def steps_min(self) -> int:
        """The number of steps with the minimum cross-validated error."""
        return int(self._require_cv_curve().find_rule_values()["step_min"])

    @property
    def steps_1se(self) -> int:
        """The smallest number of steps whose error is within one standard error of the minimum."""
        return int(self._require_cv_curve().find_rule_values()["step_1se"])

    @property
    def effective_df(self) -> float:
        """The number of nonzero coefficients, excluding the intercept."""
        return self.solution.effective_df

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return super()._get_comparison_statistics() | {"Effective df": self.effective_df}


class DescentResult(LinearResult, solution=DescentSolution):
    """A linear model that was fitted by gradient descent."""

    @property
    def solution(self) -> DescentSolution:
        """The solver's output, including the learning rate and the number of steps."""
        return cast("DescentSolution", self._fit.solution)

    @property
    def learning_rate(self) -> float:
        """The learning rate, on the scale of the standardized columns."""
        return self.solution.learning_rate

    @property
    def steps(self) -> int:
        """The number of gradient steps taken."""
        return self.solution.steps
