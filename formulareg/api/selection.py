"""Wrappers of `fit` for stepwise and best subset selection."""

from collections.abc import Sequence
from typing import cast

from formulareg.api.fitting import fit
from formulareg.decorators import wrap_public_call
from formulareg.results.selection import SelectionResult
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    FoldsLike,
    FormulaLike,
    RowValues,
)


@wrap_public_call
def stepwise(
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
    criterion: str = "bic",
    keep: Sequence[str] | None = None,
    folds: FoldsLike = 10,
    seed: int = 0,
    direction: str = "both",
    family: str | None = None,
    link: str | None = None,
) -> SelectionResult:
    """Select terms by stepwise regression, which adds or drops one term at a time.

    Parameters
    ----------
    $selection_formula
    $data
    $row_options
    $selection_options
    direction : {"both", "forward", "backward"}
        The direction of the search. "forward" starts from the terms in `keep`; "backward" and
        "both" start from the full model.
    family : str, optional
        The response distribution, such as "binomial" or "poisson", to select among generalized
        linear models. By default the models are fitted by least squares.
    $link

    Returns
    -------
    SelectionResult
        The selected model and the search path.

    Examples
    --------
    >>> fr.stepwise("Sales ~ TV * Radio + Newspaper", "marketing").selected
    ['TV', 'Radio', 'TV:Radio']
    """
    return cast(SelectionResult, fit(solver="stepwise", **locals()))


@wrap_public_call
def best_subset(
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
    criterion: str = "bic",
    keep: Sequence[str] | None = None,
    folds: FoldsLike = 10,
    seed: int = 0,
) -> SelectionResult:
    """Select terms by best subset selection, an exact search over all subsets.

    Parameters
    ----------
    $selection_formula
    $data
    $row_options
    $selection_options

    Returns
    -------
    SelectionResult
        The selected model and the best model of each size.

    Examples
    --------
    >>> fr.best_subset("Sales ~ TV * Radio + Newspaper", "marketing").selected
    ['TV', 'Radio', 'TV:Radio']
    """
    return cast(SelectionResult, fit(solver="best_subset", **locals()))
