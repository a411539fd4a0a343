"""A fitted model with several equations: its predictions, and its parameters' covariance."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.estimates import (
    Estimates,
    WaldTest,
    compute_wald_statistic,
    depends_on_directions,
)
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.multi_equation.basis import EquationBasis
from formulareg.estimation.solution import ErrorScale, Linear, Solution, describe_undefined
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.spec.model_spec import ModelSpec

# Under every link, a predictor that diverges is past this value when the iteration stops.
_MIN_DIVERGED_PREDICTOR = 3.0


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiEquationSolution(Solution):
    """An ordinal, multinomial, zero-inflated or hurdle fit. See `basis` for the coordinates.

    `predict` gives each mean on the scale of `family.transform_means`, in one row per mean.

    Attributes
    ----------
    part_fits : tuple of LeastSquaresSolution
        See `EquationBasis`.
    coordinates, covariance, flat_directions, llf, iteration_count
        As in `Optimum`, except that `covariance` is that of `cov_type`.
    degenerate_directions : ndarray of shape (n_coordinates, n_degenerate)
        An orthonormal basis of the directions whose variance a robust covariance cannot estimate.
    cov_type : str
        The name of the covariance estimator.
    max_lag : int or None
        The maximum lag of that estimator, if it has lags.
    is_link_scale : bool
        Whether `predict` gives the equations' linear predictors instead.
    """

    family: MultiEquationFamily
    part_fits: tuple[LeastSquaresSolution, ...]
    coordinates: FloatArray
    covariance: FloatArray
    flat_directions: FloatArray
    degenerate_directions: FloatArray
    llf: float
    iteration_count: int
    cov_type: str = "nonrobust"
    max_lag: int | None = None

    is_link_scale: ClassVar[bool] = False
    is_linear_in_factors: ClassVar[bool] = True
    reports_deviance: ClassVar[bool] = True

    @cached_property
    def basis(self) -> EquationBasis:
        """The map from `coordinates` to the parameters."""
        return EquationBasis(self.family, self.part_fits)

    @property
    def is_robust(self) -> bool:
        """Whether `covariance` is a sandwich estimator."""
        return self.cov_type != "nonrobust"

    @property
    def observation_count(self) -> int:
        """The number of observations."""
        return self.part_fits[0].observation_count

    @property
    def df_model(self) -> int:
        """The number of parameters that the null model lacks."""
        return sum(fit.inverse_cholesky.shape[1] for fit in self.basis.equation_fits)

    @property
    def df_resid(self) -> int:
        """The number of observations minus that of the parameters that are not aliased."""
        return self.observation_count - len(self.coordinates)

    @cached_property
    def parameters(self) -> FloatArray:
        """The parameters that give the predictions: 0 where aliased, and large where infinite."""
        return np.asarray(self.basis.loadings @ self.coordinates)

    @property
    def constants(self) -> FloatArray:
        """The last of `parameters`: the thresholds or log(theta)."""
        return self.parameters[self.basis.parameter_slices[-1]]

    def estimate_constants(self) -> FloatArray:
        """Return `constants` and their standard errors, of shape (2, n_constants); NaN if infinite."""
        span = self.basis.parameter_slices[-1]
        standard_errors = np.sqrt(self.compute_variances(self.basis.loadings[span]))
        return np.where(self.unbounded_mask[span], np.nan, [self.constants, standard_errors])

    @property
    def theta(self) -> float:
        """The shape parameter of a negative binomial count part, or its limit."""
        if self.unbounded_mask[-1]:
            return np.inf if self.constants[0] > 0 else 0.0
        return float(np.exp(self.constants[0]))

    @cached_property
    def aliased_mask(self) -> MaskArray:
        """A mask of the parameters of aliased columns."""
        masks = [np.append(False, ~fit.kept_mask) for fit in self.basis.equation_fits]
        return np.concatenate([*masks, np.zeros(len(self.constants), bool)])

    @cached_property
    def unbounded_mask(self) -> MaskArray:
        """A mask of the parameters that have no finite estimate."""
        return depends_on_directions(self.basis.loadings, self.flat_directions)

    @property
    @override
    def has_flat_likelihood(self) -> bool:
        return bool(self.unbounded_mask.any())

    def mask_undefined(self, values: FloatArray) -> FloatArray:
        """Return `values`, one for each parameter, with NaN where aliased or infinite."""
        return np.where(self.aliased_mask | self.unbounded_mask, np.nan, values)

    def list_parameter_labels(self, model_spec: ModelSpec) -> list[str | None]:
        """Return the label of each parameter; None for the placeholder of an absent intercept."""
        labels: list[str | None] = []
        for equation in self.family.equations:
            part = model_spec.parts[equation.part_index]
            has_intercept = equation.has_intercept and part.intercept
            labels.append(f"{equation.prefix}Intercept" if has_intercept else None)
            labels += [equation.prefix + label for label in part.labels]
        return [*labels, *self.family.constant_labels]

    @override
    def find_coefficient_indices(self, model_spec: ModelSpec) -> IndexArray:
        labels = self.list_parameter_labels(model_spec)[: self.basis.parameter_slices[-1].start]
        return np.flatnonzero([label is not None for label in labels])

    @override
    def list_coefficient_labels(self, model_spec: ModelSpec) -> list[str]:
        labels = self.list_parameter_labels(model_spec)
        return [str(labels[index]) for index in self.find_coefficient_indices(model_spec)]

    @override
    def build_estimates(self, model_spec: ModelSpec) -> MultiEquationEstimates:
        return MultiEquationEstimates(self, self.list_parameter_labels(model_spec))

    @property
    @override
    def scale(self) -> ErrorScale:
        return ErrorScale(1.0, np.inf)

    @override
    def select_link_scale(self) -> MultiEquationSolution:
        return _LinkScaleSolution(**{item.name: getattr(self, item.name) for item in fields(self)})

    def extract_equation(self, index: int) -> EquationSolution:
        """Return one equation as a linear solution of its part's columns."""
        span, part_fit = self.basis.parameter_slices[index], self.basis.equation_fits[index]
        intercept, *slopes = np.where(self.aliased_mask, np.nan, self.parameters)[span]
        return EquationSolution(
            intercept,
            np.array(slopes),
            family=self.family.equations[index].family,
            dependencies=part_fit.dependencies,
            unbounded_mask=self.unbounded_mask[span] if self.unbounded_mask[span].any() else None,
            model=self,
            index=index,
        )

    def compute_linear_predictors(self, columns: FloatArray) -> FloatArray:
        """Return the equations, of shape (n_equations, n_rows), without any offset.

        `columns` has the design columns as rows, as `Block.values` does.
        """
        parts, slices = self.basis.split_columns(columns), self.basis.parameter_slices
        return np.array(
            [
                self.parameters[span.start] + self.parameters[span][1:] @ parts[equation.part_index]
                for equation, span in zip(self.family.equations, slices, strict=False)
            ]
        )

    def evaluate_equations(self, block: Block) -> FloatArray:
        """Return `compute_linear_predictors` for `block`, with its offset."""
        eta = self.compute_linear_predictors(block.values)
        eta[0] = block.add_offset(eta[0])
        return eta

    def expand_derivatives(self, derivatives: FloatArray, columns: FloatArray) -> FloatArray:
        """Convert derivatives by the equations and constants to derivatives by the parameters.

        `derivatives` has shape (n_equations + n_constants, n_rows), `columns` is as in
        `compute_linear_predictors`, and the result has shape (n_parameters, n_rows).
        """
        parts, slices = self.basis.split_columns(columns), self.basis.parameter_slices
        gradients = np.empty((len(self.parameters), derivatives.shape[1]))
        for equation, span, row in zip(self.family.equations, slices, derivatives, strict=False):
            gradients[span.start] = row
            np.multiply(parts[equation.part_index], row, out=gradients[span][1:])
        gradients[slices[-1]] = derivatives[len(self.family.equations) :]
        return gradients

    @override
    def compute_log_likelihoods(self, block: Block) -> FloatArray:
        return self.family.compute_log_probabilities(
            block.response, self.evaluate_equations(block), self.constants
        )

    @override
    def predict(self, block: Block) -> FloatArray:
        values = self.evaluate_equations(block)
        if self.is_link_scale:
            return self._subtract_offset(block, self._replace_unbounded(block, values))
        means = self.family.compute_means(values, self.constants)
        return self._subtract_offset(block, self.family.transform_means(means)[0])

    def _replace_unbounded(self, block: Block, eta: FloatArray) -> FloatArray:
        """Return `eta` with its limit where it has no finite estimate: infinite, or else NaN."""
        if not self.flat_directions.size:
            return eta
        pairs = zip(self.basis.parameter_slices, self.family.equations, strict=False)
        parts = self.basis.split_columns(block.values)
        loadings = (
            np.c_[np.ones(len(block)), parts[equation.part_index].T] @ self.basis.loadings[span]
            for span, equation in pairs
        )
        is_unbounded = [depends_on_directions(rows, self.flat_directions) for rows in loadings]
        limits = np.where(np.abs(eta) > _MIN_DIVERGED_PREDICTOR, np.copysign(np.inf, eta), np.nan)
        return np.where(is_unbounded, limits, eta)

    def _subtract_offset(self, block: Block, values: FloatArray) -> FloatArray:
        """Return `values` as `predict` must: without the offset, and as a vector if there is one."""
        values = values if block.offset is None else values - block.offset
        return values[0] if len(values) == 1 else values

    @override
    def predict_with_variance(self, block: Block) -> tuple[FloatArray, FloatArray]:
        values = self.evaluate_equations(block)
        if self.is_link_scale:
            values = self._replace_unbounded(block, values)
            identity = np.eye(len(values), len(values) + len(self.constants))
            derivatives = identity[..., None].repeat(len(block), axis=2)
        else:
            means, derivatives = self.family.linearize_means(values, self.constants)
            values, multipliers = self.family.transform_means(means)
            derivatives = derivatives * multipliers[:, None]
        variances = []
        for rows in derivatives:
            loadings = self.expand_derivatives(rows, block.values).T @ self.basis.loadings
            is_unbounded = depends_on_directions(loadings, self.flat_directions)
            variances.append(np.where(is_unbounded, np.nan, self.compute_variances(loadings)))
        fitted = self._subtract_offset(block, values)
        return fitted, np.reshape(variances, fitted.shape)

    def compute_variances(self, loadings: FloatArray) -> FloatArray:
        """Return the variance of each row of `loadings` @ `coordinates`; NaN if it is degenerate."""
        variances = np.vecdot(loadings @ self.covariance, loadings)
        is_degenerate = depends_on_directions(loadings, self.degenerate_directions)
        if self.is_robust:  # a sandwich can be singular, or indefinite with multiway clusters
            is_degenerate |= variances < 1e-12 * loadings**2 @ np.abs(self.covariance.diagonal())
        return np.where(is_degenerate, np.nan, variances.clip(0))

    @override
    def find_row_violations(self, block: Block) -> Array:
        masks = []
        for fit, columns in zip(
            self.part_fits, self.basis.split_columns(block.values), strict=True
        ):
            if fit.dependencies is not None:
                masks.append(fit.find_row_violations(Block(np.vstack([columns, block.y]))))
        return np.hstack([super().find_row_violations(block), *masks])

    def describe_violations(self, model_spec: ModelSpec, is_violated: MaskArray) -> str:
        """Name the parameters that are aliased or infinite, for a message."""
        labels = np.array(self.list_parameter_labels(model_spec), str)
        undefined_labels = labels[self.aliased_mask | self.unbounded_mask].tolist()
        return describe_undefined(undefined_labels, bool(self.unbounded_mask.any()))


class _LinkScaleSolution(MultiEquationSolution):
    is_link_scale = True


@dataclass(frozen=True, eq=False)
class MultiEquationEstimates(Estimates):
    """The `Estimates` of the parameters in `parameter_range`, by default all of them."""

    solution: MultiEquationSolution
    parameter_labels: list[str | None]
    parameter_range: slice = field(default_factory=lambda: slice(None))

    @property
    @override
    def labels(self) -> list[str | None]:
        return self.parameter_labels

    @property
    @override
    def params(self) -> FloatArray:
        solution = self.solution
        return np.where(solution.aliased_mask, np.nan, solution.parameters)[self.parameter_range]

    @property
    @override
    def is_exact(self) -> bool:
        return False

    def _map_to_coordinates(self, contrasts: FloatArray | None) -> FloatArray:
        loadings = self.solution.basis.loadings[self.parameter_range]
        return loadings if contrasts is None else np.asarray(contrasts @ loadings)

    @override
    def compute_covariance(self, contrasts: FloatArray | None = None) -> FloatArray:
        loadings = self._map_to_coordinates(contrasts)
        return np.asarray(loadings @ self.solution.covariance @ loadings.T)

    @override
    def compute_standard_errors(self, contrasts: FloatArray | None = None) -> FloatArray:
        return np.sqrt(self.solution.compute_variances(self._map_to_coordinates(contrasts)))

    @override
    def compute_df(self, contrasts: FloatArray | None = None) -> float:
        return np.inf

    @override
    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        loadings, solution = self._map_to_coordinates(contrasts), self.solution
        directions = np.hstack([solution.flat_directions, solution.degenerate_directions])
        if depends_on_directions(loadings, directions).any():
            return WaldTest(np.nan, len(values), np.inf)
        return WaldTest(
            compute_wald_statistic(loadings, solution.covariance, values), len(values), np.inf
        )

    def find_aliasing_violations(self, contrasts: FloatArray, rtol: float) -> Array:
        """Return the columns of `find_violations` for aliasing, and not for infinite parameters."""
        basis = self.solution.basis
        vectors = basis.null_vectors[self.parameter_range]
        tolerances = [
            fit.dependencies.tolerances for fit in basis.equation_fits if fit.dependencies
        ]
        norms = np.linalg.norm(self._map_to_coordinates(contrasts), axis=1, keepdims=True)
        bounds = np.concatenate([[], *tolerances]) * norms + rtol * np.abs(contrasts) @ np.abs(
            vectors
        )
        return np.asarray(np.abs(contrasts @ vectors) > bounds)[:, vectors.any(axis=0)]

    @override
    def find_violations(self, contrasts: FloatArray, rtol: float) -> Array:
        loadings = self._map_to_coordinates(contrasts)
        is_unbounded = depends_on_directions(loadings, self.solution.flat_directions)
        return np.column_stack([self.find_aliasing_violations(contrasts, rtol), is_unbounded])


@dataclass(frozen=True, eq=False, kw_only=True)
class EquationSolution(Linear):
    """Equation `index` of `model`, for the inference that needs only one linear predictor."""

    model: MultiEquationSolution
    index: int

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates:
        labels = ["Intercept" if model_spec.intercept else None, *model_spec.labels]
        return MultiEquationEstimates(
            self.model, labels, self.model.basis.parameter_slices[self.index]
        )

    @override
    def build_collinearity_fit(self) -> LeastSquaresSolution:
        return self.model.basis.equation_fits[self.index]

    @override
    def describe_violations(self, model_spec: ModelSpec, is_violated: MaskArray) -> str:
        labels = np.array(["Intercept", *model_spec.labels])
        undefined_labels = labels[np.isnan(self.mask_undefined(self.parameters))].tolist()
        return describe_undefined(undefined_labels, self.unbounded_mask is not None)
