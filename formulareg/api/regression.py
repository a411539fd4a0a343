"""Wrappers of `fit` for linear, generalized linear, additive, local and lattice regression."""

from collections.abc import Mapping
from typing import cast

from formulareg.api.fitting import fit
from formulareg.decorators import wrap_public_call
from formulareg.results.gam import GAMResult
from formulareg.results.glm import GLMResult
from formulareg.results.mixed import MixedResult
from formulareg.results.nonparametric import LatticeResult, LocalResult
from formulareg.results.ols import OLSResult
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    FoldsLike,
    FormulaLike,
    RowValues,
)


@wrap_public_call
def ols(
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
    cov_type: str = "nonrobust",
    maxlags: int | None = None,
    cluster: ColumnNames | RowValues | None = None,
) -> OLSResult:
    """Fit a linear model by ordinary or weighted least squares.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, such as "y ~ x + z", or "y ~ x | firm + year" with fixed effects.
    $data
    $row_options
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC", "DK", "CR2"}
        The covariance estimator: classical, heteroscedasticity-consistent (HC0 to HC3),
        heteroscedasticity- and autocorrelation-consistent (HAC), Driscoll and Kraay's for a panel
        with `time` (DK), or bias-reduced for a `cluster` with few levels (CR2).
    $hac_and_cluster

    Returns
    -------
    OLSResult
        The fitted model.

    Examples
    --------
    >>> fit = fr.ols("Sales ~ TV * Radio", "marketing", cov_type="HC3")
    >>> fit.pvalues.lt(0.05).to_dict()["TV:Radio"]
    True
    """
    return cast(OLSResult, fit(solver="ols", **locals()))


@wrap_public_call
def glm(
    formula: FormulaLike,
    data: DataLike,
    family: str | None = None,
    link: str | None = None,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    cov_type: str | None = None,
    maxlags: int | None = None,
    cluster: ColumnNames | RowValues | None = None,
    bias_correction: bool | str = "auto",
    power: float | None = None,
    firth: bool = False,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
) -> GLMResult:
    """Fit a generalized linear model, such as a logistic regression, by maximum likelihood.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, such as "y ~ x + offset(log(n))". A binomial response can be 0/1, a
        factor with two levels, cbind(successes, failures), or a proportion with the numbers of
        trials in `weights`. With a random-effects term, such as `(1 | g)`, the fit is that of
        `mixed`.
    $data
    family : str
        The response distribution, which is required: "binomial", "poisson", "negative_binomial",
        "gamma", "gaussian", "quasibinomial", "quasipoisson", "tweedie", "ordinal" or
        "multinomial". An ordinal response needs an order: numbers, a categorical column, or
        `factor(y, levels=[...])`. The first level of a multinomial response is the reference.
    $link
    $row_options
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC", "DK", "CR2"}, optional
        The covariance estimator. The default is "nonrobust" (model-based), or "HC1" for a 0/1
        response with non-integer weights.
    $hac_and_cluster
    bias_correction : bool or "auto", default "auto"
        Whether to correct the incidental parameter bias of a binomial model with one or two fixed
        effects. "auto" does so if the bias of a slope exceeds half its standard error.
    $power
    firth : bool, default False
        Whether to maximize Firth's penalized likelihood, for the binomial family. It reduces the
        small-sample bias, and its estimates are finite under separation.
    zero_inflation : str, optional
        For a poisson or negative_binomial family, the predictors of the log-odds of a structural
        zero: "~ z", "~ 1" for a constant, or "~ ." for the terms of `formula`.
    hurdle : str, optional
        The predictors of the log-odds of a positive count, in the same form. The positive counts
        then have the zero-truncated distribution.

    Returns
    -------
    GLMResult
        The fitted model. An ordinal, multinomial, zero-inflated or hurdle model is a
        `MultiEquationResult`.

    Examples
    --------
    >>> fit = fr.glm("default ~ balance + student", "ISLR::Default", family="binomial")
    >>> fit.coef_table(exponentiate=True)["coef"].round(2).tolist()
    [0.0, 1.01, 0.49]
    """
    return cast(GLMResult, fit(solver="glm", **locals()))


@wrap_public_call
def gam(
    formula: FormulaLike,
    data: DataLike,
    family: str = "gaussian",
    link: str | None = None,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    power: float | None = None,
) -> GAMResult:
    """Fit a generalized additive model, with smoothing parameters estimated by REML.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, with parametric terms and smooth terms such as `s(x, k=10)`,
        `s(hour, bs="cc", period=24)`, `s(x, by=g)`, `te(x, z)`, and random effects such as `(1 | g)`.
    $data
    family : str
        The response distribution: "gaussian", "binomial", "poisson", "negative_binomial", "gamma",
        "quasibinomial", "quasipoisson" or "tweedie".
    $link
    $row_options
    $power

    Returns
    -------
    GAMResult
        The fitted model.

    Examples
    --------
    >>> fit = fr.gam("wage ~ s(age) + s(year, k=5) + education", "ISLR::Wage")
    >>> fit.smooths["edf"].round(1).tolist()
    [5.1, 1.2]
    """
    return cast(GAMResult, fit(solver="gam", **locals()))


@wrap_public_call
def mixed(
    formula: FormulaLike,
    data: DataLike,
    family: str = "gaussian",
    link: str | None = None,
    *,
    reml: bool = True,
    quadrature: int = 1,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
) -> MixedResult:
    """Fit a mixed model, also called a multilevel or hierarchical model, as R's lme4 does.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, with random-effects terms such as `(1 | g)`, `(x | g)`, `(x || g)` and
        `(1 | a/b)`.
    $data
    family : {"gaussian", "binomial", "poisson", "negative_binomial", "gamma"}
        The response distribution.
    $link
    reml : bool
        Whether a linear mixed model maximizes the restricted likelihood, and not the full one.
        Other families always maximize the full likelihood.
    quadrature : int
        The number of nodes of adaptive Gauss-Hermite quadrature, for a generalized model with one
        scalar random effect. 1 is Laplace's approximation.
    $row_options

    Returns
    -------
    MixedResult
        The fitted model.

    Examples
    --------
    >>> fit = fr.mixed("Reaction ~ Days + (Days | Subject)", "lme4::sleepstudy")
    >>> fit.coef_table()["df"].round(1).tolist()
    [17.0, 17.0]
    """
    return cast(MixedResult, fit(solver="mixed", **locals()))


@wrap_public_call
def lwlr(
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
    bandwidth: float | Mapping[str, float] | None = None,
    span: float | None = None,
    neighbors: int | None = None,
    kernel: str | None = None,
    degree: int = 1,
    robust: bool = False,
) -> LocalResult:
    """Fit a locally weighted regression: a kernel-weighted polynomial at each query point.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, with main effects only, such as "y ~ x + z".
    $data
    $row_options
    bandwidth : float or dict, optional
        The standard deviation of the Gaussian kernel, in the units of the predictors, or a
        mapping from terms to it. By default it is selected by leave-one-out cross-validation.
    span : float, optional
        The proportion of the rows in each local fit, as in R's loess. It replaces `bandwidth`.
    neighbors : int, optional
        The number of nearest neighbors in each local fit. It replaces `bandwidth` and `span`.
    kernel : {"gaussian", "tricube", "uniform"}, optional
        The weight function. "tricube" and "uniform" require `span` or `neighbors`.
    degree : {0, 1, 2}
        The degree of the local polynomial.
    robust : bool
        Whether to downweight outliers by iterative bisquare reweighting.

    Returns
    -------
    LocalResult
        The fitted model.

    Examples
    --------
    >>> fr.lwlr("Sales ~ TV", "marketing", bandwidth=30).bandwidth
    {'TV': 30.0}
    """
    return cast(LocalResult, fit(solver="lwlr", **locals()))


@wrap_public_call
def lattice(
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
    monotone: Mapping[str, str] | None = None,
    lattice_size: int = 2,
    keypoints: int | None = None,
    smoothness: float | None = None,
    folds: FoldsLike = 5,
    seed: int = 0,
) -> LatticeResult:
    """Fit a calibrated lattice model, with optional monotonicity constraints.

    A piecewise-linear calibrator maps each term to [0, 1]. The prediction is the multilinear
    interpolation of a lookup table, the lattice, at the calibrated values.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula, such as "y ~ x + z".
    $data
    $row_options
    monotone : dict, optional
        A mapping from terms to their constraint, "increasing" or "decreasing".
    lattice_size : int
        The number of vertices along each dimension of the lattice.
    keypoints : int, optional
        The number of knots of each calibrator. By default cross-validation selects a coarse or a
        fine number between 5 and 40. If `smoothness` is given, the fine number is used.
    smoothness : float, optional
        The strength of the roughness penalty. By default it is selected by cross-validation.
    $folds_and_seed

    Returns
    -------
    LatticeResult
        The fitted model.

    Examples
    --------
    >>> fr.lattice("Sales ~ TV + Radio", "marketing", monotone={"TV": "increasing"}).table.shape
    (2, 2)
    """
    return cast(LatticeResult, fit(solver="lattice", **locals()))
