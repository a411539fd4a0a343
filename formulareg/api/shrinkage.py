"""Wrappers of `fit` for ridge, lasso and forward stagewise regression."""

from collections.abc import Mapping, Sequence
from typing import cast

from formulareg.api.fitting import fit
from formulareg.decorators import wrap_public_call
from formulareg.results.path_methods import PenalizedResult, StagewiseResult
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    FloatArray,
    FoldsLike,
    FormulaLike,
    RowValues,
)


@wrap_public_call
def ridge(
    formula: FormulaLike,
    data: DataLike,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    alpha: float | None = None,
    alphas: Sequence[float] | FloatArray | None = None,
    standardize: bool = True,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    family: str | None = None,
    link: str | None = None,
    power: float | None = None,
    folds: FoldsLike = 10,
    seed: int = 0,
    rule: str = "min",
    penalty_weights: Mapping[str, float] | None = None,
) -> PenalizedResult:
    """Fit a ridge regression, which has an L2 penalty.

    The objective is half the weighted mean squared error plus `alpha / 2` times the sum of the
    squared coefficients. The intercept is not penalized.

    Parameters
    ----------
    $formula
    $data
    $row_options
    $penalty_strength
    $penalized_model_options
    $shrinkage_options

    Returns
    -------
    PenalizedResult
        The fitted model.

    Examples
    --------
    >>> fr.ridge("Sales ~ .", "marketing", alpha=0.1).alpha
    0.1
    """
    return cast(PenalizedResult, fit(solver="ridge", **locals()))


@wrap_public_call
def lasso(
    formula: FormulaLike,
    data: DataLike,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    alpha: float | None = None,
    alphas: Sequence[float] | FloatArray | None = None,
    l1_ratio: float = 1.0,
    grouped: bool = False,
    standardize: bool = True,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    family: str | None = None,
    link: str | None = None,
    power: float | None = None,
    folds: FoldsLike = 10,
    seed: int = 0,
    rule: str = "min",
    penalty_weights: Mapping[str, float] | None = None,
) -> PenalizedResult:
    """Fit a lasso regression, which has an L1 penalty, or an elastic net.

    The lasso objective is half the weighted mean squared error plus `alpha` times the sum of the
    absolute coefficients. The intercept is not penalized.

    Parameters
    ----------
    $formula
    $data
    $row_options
    $penalty_strength
    l1_ratio : float
        The elastic net mixing parameter: the L1 penalty has weight `l1_ratio`, and the ridge
        penalty has weight `1 - l1_ratio`.
    grouped : bool
        Whether to use the group lasso, which keeps or drops all columns of a term together, such
        as those of a factor or a spline.
    $penalized_model_options
    $shrinkage_options

    Returns
    -------
    PenalizedResult
        The fitted model.

    Examples
    --------
    >>> fit = fr.lasso("Sales ~ TV + Radio + Newspaper", "marketing", rule="1se")
    >>> fit.params.ne(0).to_dict()["Newspaper"]
    False
    """
    return cast(PenalizedResult, fit(solver="lasso", **locals()))


@wrap_public_call
def stagewise(
    formula: FormulaLike,
    data: DataLike,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    step: float = 0.01,
    steps: int | None = None,
    folds: FoldsLike = 10,
    seed: int = 0,
    rule: str = "min",
    penalty_weights: Mapping[str, float] | None = None,
) -> StagewiseResult:
    """Fit a linear model by incremental forward stagewise regression.

    Each step makes a small change to the coefficient of the column that is most correlated with
    the residuals.

    Parameters
    ----------
    $formula
    $data
    $row_options
    step : float
        The step size, on the scale of the standardized columns and response.
    steps : int, optional
        The number of steps. By default it is selected by cross-validation.
    $shrinkage_options

    Returns
    -------
    StagewiseResult
        The fitted model.

    Examples
    --------
    >>> fr.stagewise("Sales ~ .", "marketing", steps=50).path.shape
    (51, 6)
    """
    return cast(StagewiseResult, fit(solver="stagewise", **locals()))
