"""The solution classes of the penalized, iterative, model selection and robust solvers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, cast, override

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.estimates import Estimates, RobustEstimates
from formulareg.estimation.solution import Linear
from formulareg.runtime.arrays import Array, LazyArray
from formulareg.solvers import load_solver_class

if TYPE_CHECKING:
    from formulareg.solvers.selection.selector import Selector

PSEUDO_RSQUARED_LABEL = "Pseudo R-squared"


@dataclass(frozen=True, eq=False, kw_only=True)
class PenalizedSolution(Linear):
    """A ridge, lasso or elastic net fit at the penalty strength `alpha`."""

    alpha: float
    effective_df: float

    supports_sparse: ClassVar[bool] = True


@dataclass(frozen=True, eq=False, kw_only=True)
class StagewiseSolution(Linear):
    """A forward stagewise fit after `steps` steps."""

    steps: int
    effective_df: float

    supports_sparse: ClassVar[bool] = True


@dataclass(frozen=True, eq=False, kw_only=True)
class DescentSolution(Linear):
    """A gradient descent fit after `steps` steps of size `learning_rate`."""

    learning_rate: float
    steps: int


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectedSolution(Linear):
    """The model that a stepwise or best-subset search selected, with the path of the search.

    Attributes
    ----------
    term_masks : ndarray of bool, of shape (n_models, n_terms)
        The terms of each model on the path.
    ranks : ndarray of shape (n_models,)
        The rank of each model, excluding the intercept and any fixed effects.
    losses : ndarray of shape (n_models,)
        The residual sum of squares, or for a GLM the deviance.
    aic, bic : ndarray of shape (n_models,)
        The information criteria.
    selected_index : int
        The index of the selected model in those arrays.
    """

    term_masks: Array
    ranks: Array
    losses: Array
    aic: Array
    bic: Array
    selected_index: int

    supports_sparse: ClassVar[bool] = True


@dataclass(frozen=True, eq=False, kw_only=True)
class RobustSolution(Linear):
    """A quantile regression or Huber fit.

    Attributes
    ----------
    loadings, covariance : ndarray or None
        The factors of the covariance, as in `RobustEstimates`.
    standard_errors : ndarray of shape (n_columns + 1,) or None
        Set instead of those factors in a model that an earlier release saved.
    """

    df_resid: int
    loadings: Array | None = None
    covariance: Array | LazyArray | None = None
    standard_errors: Array | None = None

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates | None:
        if self.loadings is None or self.covariance is None:
            return None
        return RobustEstimates(self, model_spec, self.loadings, self.covariance, self.df_resid)

    @property
    def estimates_mean(self) -> bool:
        """False, because the fit estimates a conditional quantile or Huber's location."""
        return False


def is_sequential_search(solver_name: str) -> bool:
    """Return whether the path of a selection solver is a sequence of moves, not of model sizes."""
    return cast("type[Selector]", load_solver_class(solver_name)).is_sequential
