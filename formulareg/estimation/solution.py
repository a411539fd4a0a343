"""`Solution` and `Linear`, the output of a solver, and the records that they contain."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.estimates import Estimates
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.separation import Separation
from formulareg.families.continuous import Gaussian
from formulareg.families.family import Family
from formulareg.messages import format_list
from formulareg.runtime.arrays import Array, scatter_rows

_GAUSSIAN = Gaussian()


@dataclass(frozen=True, eq=False)
class CVCurve:
    """The cross-validated error at each candidate value of a tuned setting.

    Attributes
    ----------
    setting : str
        The name of the setting.
    values, mse, se : ndarray of shape (n_values,)
        The candidate values, their mean held-out errors, and the standard errors of those means.
    selected_index : int
        The index of the selected value.
    """

    setting: str
    values: Array
    mse: Array
    se: Array
    selected_index: int

    def find_one_se_index(self) -> int:
        """Return the first index whose error is within one standard error of the minimum."""
        best_index = int(np.argmin(self.mse))
        return int(np.argmax(self.mse <= self.mse[best_index] + self.se[best_index]))

    def find_rule_values(self) -> dict[str, float]:
        """Return the values that the rules select, as "<setting>_min" and "<setting>_1se"."""
        return {
            f"{self.setting}_min": self.values[np.argmin(self.mse)].item(),
            f"{self.setting}_1se": self.values[self.find_one_se_index()].item(),
        }


class ErrorScale(NamedTuple):
    """The error variance, and the degrees of freedom for t and F distributions."""

    variance: float
    df: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """The numerical result of a solver.

    Subclass it as a frozen dataclass of arrays and plain values, and define `predict`.

    Parameters
    ----------
    facts : dict
        Labeled values for the summary.
    objective : str
        A description of the minimized objective, for the summary.
    notes : tuple of str
        Notes for the summary.
    tuned : dict
        The settings that the solver selected. `importance` holds them fixed when it refits.
    attributes : dict
        Values that become attributes of the result, as those in `tuned` do.
    cv : CVCurve, optional
        The cross-validated error as a function of a tuned setting.
    family : Family
        The response distribution and link function. `predict` returns the linear predictor.
    """

    facts: dict[str, Any] = field(default_factory=dict)
    objective: str = ""
    notes: tuple[str, ...] = ()
    tuned: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    cv: CVCurve | None = None
    family: Family = _GAUSSIAN

    # Whether `predict` takes each batch as one block, instead of in cache-sized blocks.
    requires_full_batches: ClassVar[bool] = False
    # Whether `predict` handles `Block.sparse_columns`.
    supports_sparse: ClassVar[bool] = False
    # Whether the prediction at a factor's averaged columns is the average over its levels.
    is_linear_in_factors: ClassVar[bool] = False
    # Whether the summary reports the deviance and the likelihood, even for a Gaussian family.
    reports_deviance: ClassVar[bool] = False

    def predict(self, block: Block) -> Array:
        """Return the predictions on the link scale, of shape (n_rows,), excluding any offset."""
        raise NotImplementedError

    def predict_with_variance(self, block: Block) -> tuple[Array, Array]:
        """Return the predictions and their variances, each of shape (n_rows,).

        Only a solution whose `scale` is not None needs to implement this.
        """
        raise NotImplementedError

    def predict_with_df(
        self, block: Block, is_observation: bool
    ) -> tuple[Array, Array, Array | float]:
        """Return the results of `predict_with_variance`, and their degrees of freedom.

        `is_observation` is True for a prediction interval, to whose variance the caller adds the
        error variance. Requires `scale`.
        """
        assert self.scale is not None
        return *self.predict_with_variance(block), self.scale.df

    def build_collinearity_fit(self) -> Solution | None:
        """Return a least-squares fit with the covariance of the slopes, for their VIFs.

        None, the default, selects the least-squares fit of the design.
        """
        return None

    def build_estimates(self, model_spec: ModelSpec) -> Estimates | None:
        """Return the parameters with their covariance, or None if the method gives no covariance.

        Tests, confidence intervals and the standard errors of marginal effects and means all follow
        from the result. Any costly computation belongs in its methods, not here.
        """
        return None

    def find_coefficient_indices(self, model_spec: ModelSpec) -> Array:
        """Return the positions of the reported coefficients among the `parameters`."""
        return np.arange(1 - model_spec.intercept, model_spec.column_count + 1)

    def list_coefficient_labels(self, model_spec: ModelSpec) -> list[str]:
        """Return the label of each reported coefficient."""
        return ["Intercept"] * model_spec.intercept + model_spec.labels

    def select_link_scale(self) -> Solution:
        """Return the solution whose predictions are those of `scale="link"`."""
        return self

    @property
    def absorbed_effects(self) -> AbsorbedEffects | None:
        """The estimated fixed effects, or None if there are none."""
        return None

    @property
    def dependencies(self) -> LinearDependencies | None:
        """The linear dependencies among the design columns, or None if there are none."""
        return None

    @property
    def scale(self) -> ErrorScale | None:
        """The error variance and its degrees of freedom; None if the method estimates none."""
        return None

    @property
    def estimates_mean(self) -> bool:
        """Whether the fit is a conditional mean, as opposed to a quantile or other location."""
        return True

    @property
    def has_flat_likelihood(self) -> bool:
        """Whether a finite prediction can lack a variance because a parameter is infinite."""
        return False

    @property
    def is_bias_corrected(self) -> bool:
        """Whether the slopes are corrected for bias, so that they do not maximize the likelihood."""
        return bool(self.tuned.get("bias_correction"))

    @property
    def is_firth(self) -> bool:
        """Whether the estimates maximize Firth's penalized likelihood."""
        return bool(self.tuned.get("firth"))

    def build_summary_items(self) -> dict[str, Any]:
        """Return the labeled values of the summary. Override this to compute costly ones lazily."""
        return self.facts

    def compute_residuals(self, block: Block) -> Array:
        """Return the response minus the fitted mean, of shape (n_rows,)."""
        return self.family.compute_residuals(block, self.predict(block))

    def compute_log_likelihoods(self, block: Block) -> Array:
        """Return the log-probability of each row's response, of shape (n_rows,).

        Only a solution with a `MultiEquationFamily` needs to implement this.
        """
        raise NotImplementedError

    def find_row_violations(self, block: Block) -> Array:
        """Return a mask of the linear dependencies that each row of `block` violates.

        The shape is (n_rows, n_dependencies). A row with any violation is not estimable.
        """
        return np.zeros((len(block), 0), bool)

    def get_encoding_options(self, model_spec: ModelSpec) -> dict[str, Any]:
        """Return the `Encoder` options that produce the blocks that `predict` expects."""
        return {"min_block_rows": None if self.requires_full_batches else 0}

    def apply_to_block(self, block: Block, task: Callable[[Self, Block], Array]) -> Array:
        """Return `task(self, block)`, of shape (n_outputs, n_rows).

        Subclasses override this if some rows need a different solution, as do rows that average
        over the levels of an absorbed factor.
        """
        return task(self, block)


@dataclass(frozen=True, eq=False)
class LinearDependencies:
    """The linear dependencies that make columns aliased.

    Every training row x satisfies `constants + x @ vectors == 0`, up to rounding error.

    Attributes
    ----------
    constants : ndarray of shape (n_dependencies,)
        The constant term of each dependency.
    vectors : ndarray of shape (n_columns, n_dependencies)
        The coefficients of the columns in each dependency.
    tolerances : ndarray of shape (n_dependencies,)
        The largest deviation from zero that counts as rounding error in a typical row.
    """

    constants: Array
    vectors: Array
    tolerances: Array

    @property
    def parameter_vectors(self) -> Array:
        """`constants` stacked on `vectors`, of shape (n_columns + 1, n_dependencies)."""
        return np.vstack([self.constants, self.vectors])

    def find_violations(
        self, deviations: Array, tolerance_scale: Any = 1.0, error_bounds: Any = 0.0
    ) -> Array:
        """Return a mask of the `deviations` that exceed rounding error: the estimability test.

        Parameters
        ----------
        deviations : ndarray of shape (..., n_dependencies)
            The value of each dependency at each row or linear combination.
        tolerance_scale : float or ndarray
            The magnitude of each combination relative to a typical row.
        error_bounds : float or ndarray
            The absolute deviation that the combination's own numerical error can explain.
        """
        return np.asarray(np.abs(deviations) > self.tolerances * tolerance_scale + error_bounds)

    def select_subset(self, mask: Array) -> LinearDependencies:
        """Return the dependencies selected by `mask`, of shape (n_dependencies,)."""
        return LinearDependencies(
            self.constants[mask], self.vectors[:, mask], self.tolerances[mask]
        )

    def expand_columns(self, column_indices: Array, column_count: int) -> LinearDependencies:
        """Re-index from the columns at `column_indices` to a design of `column_count` columns."""
        return replace(self, vectors=scatter_rows(self.vectors, column_indices, column_count))

    def find_pivot_columns(self, aliased_mask: Array) -> Array:
        """Return the column that each dependency makes aliased, of shape (n_dependencies,).

        This is the last column in `aliased_mask` whose coefficient is 1. If `aliased_mask` is all
        False, every column is a candidate.
        """
        is_one = (self.vectors == 1) & (aliased_mask[:, None] | ~aliased_mask.any())
        return np.asarray(len(is_one) - 1 - is_one[::-1].argmax(axis=0))


@dataclass(frozen=True, eq=False)
class CoefficientPath:
    """The coefficients at each value of a setting, such as a penalty or an iteration count.

    Attributes
    ----------
    setting : str
        The name of the setting.
    values, intercepts : ndarray of shape (n_values,)
        The values of the setting, and the intercept at each.
    column_indices : ndarray of shape (n_path_columns,)
        The design columns in `slopes`. Columns that are zero along the whole path may be absent.
    slopes : ndarray of shape (n_values, n_path_columns)
        The slopes at each value.
    losses : ndarray of shape (n_values,) or None
        The training loss at each value, if the solver records it.
    """

    setting: str
    values: Array
    intercepts: Array
    column_indices: Array
    slopes: Array
    losses: Array | None = None


@dataclass(frozen=True, eq=False)
class Linear(Solution):
    """A solution with an intercept and slopes, in the original units of the data.

    It also accepts the keyword arguments of `Solution`.

    Parameters
    ----------
    intercept : float
        Zero if the model has no intercept.
    slopes : ndarray of shape (n_columns,)
        NaN for aliased columns.
    dependencies : LinearDependencies, optional
        The linear dependencies among the columns, used to test estimability.
    path : CoefficientPath, optional
        The coefficients as a function of a setting.
    absorbed_effects : AbsorbedEffects, optional
        The fixed effects, if the formula has any.
    loss : str or float
        The minimized loss: "squared", "largest", or the quantile of a check loss.
    separation : Separation, optional
        The separation found in a GLM.
    unbounded_mask, unidentified_mask : ndarray of shape (n_columns + 1,), optional
        Masks over the intercept and slopes of the coefficients to report as NaN: those that are
        infinite, and those whose label names a level that is absent from the training rows.
    """

    intercept: float
    slopes: Array
    dependencies: LinearDependencies | None = field(default=None, kw_only=True)
    path: CoefficientPath | None = field(default=None, kw_only=True)
    absorbed_effects: AbsorbedEffects | None = field(default=None, kw_only=True)
    loss: str | float = field(default="squared", kw_only=True)
    separation: Separation | None = field(default=None, kw_only=True)
    unbounded_mask: Array | None = field(default=None, kw_only=True)
    unidentified_mask: Array | None = field(default=None, kw_only=True)

    is_linear_in_factors: ClassVar[bool] = True

    def find_row_violations(self, block: Block) -> Array:
        """Return a mask of shape (n_rows, n_dependencies) of the violated `dependencies`."""
        if (dependencies := self.dependencies) is None:
            return super().find_row_violations(block)
        deviations = self.multiply_columns(block, dependencies.vectors) + dependencies.constants
        if self.absorbed_effects is not None:
            deviations -= self.absorbed_effects.compute_contribution(
                block, np.pad(dependencies.vectors, ((0, 1), (0, 0)))
            )
        if not (violations := dependencies.find_violations(deviations)).any():
            return violations
        # Rounding error grows with the terms of a dependency, which are large when extrapolating.
        magnitudes = self.multiply_columns(
            replace(block, values=np.abs(block.values)), np.abs(dependencies.vectors)
        )
        return dependencies.find_violations(deviations, error_bounds=1e-12 * magnitudes)

    def multiply_columns(self, block: Block, coefficients: Array) -> Array:
        """Return X @ `coefficients`, where X is the design matrix of `block`, without intercept.

        `coefficients` has shape (n_columns,) or (n_columns, k).
        """
        return block.matvec(coefficients)

    @property
    def estimates_mean(self) -> bool:
        """Whether the fit is a conditional mean, which is the case for the squared loss."""
        return self.loss == "squared"

    @property
    def parameters(self) -> Array:
        """The intercept and then the slopes, of shape (n_columns + 1,)."""
        return np.append(self.intercept, self.slopes)

    def describe_violations(self, model_spec: ModelSpec, is_violated: Array) -> str:
        """Name the aliased column of each dependency in the mask `is_violated`, for a message."""
        assert self.dependencies is not None
        pivot_columns = self.dependencies.find_pivot_columns(np.isnan(self.slopes))
        labels = [model_spec.labels[index] for index in np.sort(pivot_columns[is_violated])]
        return describe_undefined(labels, self.unbounded_mask is not None)

    def mask_undefined(self, values: Array) -> Array:
        """Return `values`, of shape (n_columns + 1,), with NaN where unbounded or unidentified."""
        for mask in (self.unbounded_mask, self.unidentified_mask):
            values = values if mask is None else np.where(mask, np.nan, values)
        return values

    def expand_columns(self, column_indices: Array, column_count: int) -> Linear:
        """Re-index from the columns at `column_indices` to a design of `column_count` columns.

        The other slopes are zero. The result is a plain `Linear` that keeps only the coefficients,
        `family`, `loss`, `dependencies`, `separation` and `unbounded_mask`.
        """
        coefficient_indices = np.r_[0, column_indices + 1]
        return Linear(
            self.intercept,
            scatter_rows(self.slopes, column_indices, column_count),
            family=self.family,
            loss=self.loss,
            dependencies=self.dependencies
            and self.dependencies.expand_columns(column_indices, column_count),
            separation=self.separation
            and self.separation.expand_columns(column_indices, column_count),
            unbounded_mask=None
            if self.unbounded_mask is None
            else scatter_rows(self.unbounded_mask, coefficient_indices, column_count + 1),
        )

    def is_estimable(self, block: Block) -> Array:
        """Return a mask of shape (n_rows,) of the rows that the finite coefficients determine."""
        is_undetermined = self.find_row_violations(block).any(axis=1)
        if self.absorbed_effects is not None:
            is_undetermined |= self.absorbed_effects.has_unseen_level(block)
            if not is_undetermined.all():
                is_undetermined |= self.absorbed_effects.is_disconnected(block)
        return np.asarray(~is_undetermined)

    def predict(self, block: Block) -> Array:
        """Return the linear predictor without offset, of shape (n_rows,); infinite if separated."""
        fitted = self.predict_finite(block)
        if self.separation is None:
            return fitted
        signs = self.separation.find_limit_signs(self, block)
        return np.where(signs == 0, fitted, np.copysign(np.inf, signs))

    def predict_finite(self, block: Block) -> Array:
        """Return the linear predictor as `predict` does, but ignoring separation."""
        slopes = np.where(np.isnan(self.slopes), 0.0, self.slopes)
        fitted = self.intercept + self.multiply_columns(block, slopes)
        if self.absorbed_effects is not None:
            # The fixed effects of the model are those of y - X @ slopes.
            fitted += self.absorbed_effects.compute_contribution(block, np.append(-slopes, 1))
        return fitted


def describe_undefined(labels: list[str], has_separation: bool) -> str:
    """Return a phrase that names the coefficients `labels` as aliased, or perhaps as separated."""
    reason = "aliased or separated" if has_separation else "aliased"
    return f"{format_list(labels, limit=4)}, which {'is' if len(labels) == 1 else 'are'} {reason}"
