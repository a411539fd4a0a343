"""Validation of the array shapes of a loaded model, which would otherwise fail only on use."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.moments import Moments
from formulareg.estimation.separation import SeparatingDirection
from formulareg.estimation.solution import Linear
from formulareg.families.links import LINKS
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.serialization.field_types import check_field_types
from formulareg.serialization.schema import get_record_tag

if TYPE_CHECKING:
    from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
    from formulareg.estimation.multi_equation.solution import MultiEquationSolution
    from formulareg.solvers.lattices.lattice import LatticeSolution
    from formulareg.solvers.local.solution import LocalSolution

type _Shape = tuple[int | str, ...]


def check_shapes(record: object, **shapes: _Shape) -> None:
    """Raise `ValueError` unless each attribute of `record` is None or has its shape in `shapes`.

    A string in a shape matches any length, which must be the same wherever that string occurs.
    """
    lengths: dict[str, int] = {}
    for name, shape in shapes.items():
        if (array := getattr(record, name)) is not None:
            _check_shape(name, array, shape, lengths)


def _check_shape(name: str, array: Any, shape: _Shape, lengths: dict[str, int]) -> None:
    expected = tuple(
        lengths.setdefault(axis, length) if isinstance(axis, str) else axis
        for axis, length in zip(shape, array.shape, strict=False)
    )
    if array.shape != expected or len(expected) != len(shape):
        raise ValueError(
            f"its array {name} has shape {array.shape}, which does not match the model"
        )


def _check_each_shape(name: str, arrays: tuple[Any, ...], shapes: list[_Shape]) -> None:
    if len(arrays) != len(shapes):
        raise ValueError(f"it has {len(arrays)} arrays {name}, not {len(shapes)}")
    for array, shape in zip(arrays, shapes, strict=True):
        _check_shape(name, array, shape, {})


def check_fit(fit: Fit) -> None:
    """Raise `ValueError` unless the solution and the statistics of `fit` match its formula."""
    model_spec, solution, statistics = fit.model_spec, fit.solution, fit.stored_statistics
    check_field_types(fit)
    if fit.nobs < 0:
        raise ValueError(f"it has {fit.nobs} observations")
    if solution.family.link not in LINKS:
        raise ValueError(f"its link {solution.family.link!r} is unknown")
    _check_options(fit)
    if isinstance(solution, Linear):
        check_linear_solution(solution, model_spec.column_count)
        if solution.absorbed_effects is not None:
            _check_absorbed_effects(solution.absorbed_effects, model_spec)
    if solution.cv is not None:
        check_shapes(solution.cv, values=("n",), mse=("n",), se=("n",))
        _check_indices("chosen", solution.cv.selected_index, len(solution.cv.values))
    if check_solution := _CHECKS_BY_TAG.get(get_record_tag(type(solution))):
        check_solution(solution, model_spec)
    if fit.has_equations:
        _check_equations(solution, model_spec)  # type: ignore[arg-type]
    _check_statistics(statistics, model_spec)
    if isinstance(fit, GroupedFit):
        _check_groups(fit)
        for group_fit in filter(None, fit.stored_groups or ()):
            check_fit(group_fit)


def _check_indices(name: str, indices: Any, length: int) -> None:
    if not np.isin(indices, range(length)).all():
        raise ValueError(f"its field {name} has an index that is out of range")


def _check_groups(fit: GroupedFit) -> None:
    vector_names = ("group_ids", "observation_counts", "is_fitted", "rsquared")
    group_count = len(fit.solution.solutions)
    check_shapes(
        fit.solution,
        **dict.fromkeys(vector_names, (group_count,)),
        coefficients=(group_count, "k"),
        standard_errors=(group_count, "k"),
        scales=(group_count, 2),
    )


def _check_local(solution: LocalSolution, model_spec: ModelSpec) -> None:
    check_shapes(
        solution,
        values=(model_spec.column_count + 1, "n"),
        **dict.fromkeys(("weights", "robustness_weights"), ("n",)),
        **dict.fromkeys(("distance_columns", "scales", "bandwidths"), (len(solution.labels),)),
    )
    _check_indices("axes", solution.distance_columns, model_spec.column_count)


def _check_lattice(solution: LatticeSolution, model_spec: ModelSpec) -> None:
    term_count = len(solution.keypoints)
    basis_size = len(solution.basis.evaluate_basis(np.zeros((term_count, 1))))
    check_shapes(solution, column_starts=(term_count,), coefficients=(basis_size,))
    _check_indices("starts", solution.column_starts, model_spec.column_count)
    shapes: list[_Shape] = [(len(keypoints),) for keypoints in solution.keypoints]
    _check_each_shape("calibrators", solution.calibrators, shapes)


# By the tag of the record, so that loading one type of solution does not import the others.
_CHECKS_BY_TAG: dict[str | None, Callable[[Any, ModelSpec], None]] = {
    "additive": lambda solution, spec: check_shapes(solution, penalty=(spec.column_count,)),
    "local": _check_local,
    "lattice": _check_lattice,
}


def _check_options(fit: Fit) -> None:
    for name, value in vars(fit.options).items():
        column_names = value if name in ("panel", "by") and isinstance(value, tuple) else [value]
        if value is not None and not all(isinstance(item, str) for item in column_names):
            raise ValueError(f"its option {name} has a value of the wrong type")
    if fit.model_spec.lag_spec is not None and fit.options.time is None:
        raise ValueError("it has lags or an adstock, but no time column")
    if isinstance(fit, GroupedFit) and len(fit.options.by or ()) != len(fit.model_spec.by_groups):
        raise ValueError("its option by does not match its groups")


def _check_statistics(statistics: Any, model_spec: ModelSpec) -> None:
    if (residual_sums := statistics.get("residual_sums")) is not None:
        check_shapes(residual_sums, power_sums=(4,))
        _check_moments(residual_sums.response_moments, 1, 1)
    if (likelihoods := statistics.get("likelihoods")) is not None:
        check_field_types(likelihoods)
    if (sds := statistics.get("sds")) is not None:
        _check_shape("sds", sds, (model_spec.column_count + 1,), {})
    if (predictor_bounds := statistics.get("predictor_bounds")) is not None:
        for bounds in predictor_bounds.values():
            _check_shape("ranges", bounds, (2,), {})
    if (tests := statistics.get("instrument_tests")) is not None:
        endogenous_count = len(tests.endogenous_labels)
        check_shapes(
            tests,
            first_stage_coefficients=(3, endogenous_count, len(tests.instrument_labels)),
            first_stage_tests=(endogenous_count, 3),
            conditional_statistics=(endogenous_count,),
            endogeneity_test=(3,),
        )
        if tests.anderson_rubin is not None:
            check_shapes(tests.anderson_rubin, coefficients=(2, "k"), covariances=(3, "k", "k"))


def _check_moments(moments: Moments, variable_count: int, group_count: int | str) -> None:
    check_shapes(
        moments,
        group_weights=(group_count,),
        origin=(variable_count,),
        shift=(variable_count, group_count),
        cross=(variable_count, variable_count),
    )


def check_linear_solution(solution: Linear, column_count: int) -> None:
    """Raise `ValueError` unless `solution` has the shapes of a fit of `column_count` columns."""
    mask_shape = (column_count + 1,)
    check_shapes(
        solution, slopes=(column_count,), unbounded_mask=mask_shape, unidentified_mask=mask_shape
    )
    if solution.dependencies is not None:
        check_shapes(
            solution.dependencies, constants=("k",), vectors=(column_count, "k"), tolerances=("k",)
        )
    for rule in solution.separation.rules if solution.separation else ():
        if isinstance(rule, SeparatingDirection):
            check_shapes(rule, slopes=(column_count,))
    if isinstance(solution, LeastSquaresSolution):
        _check_least_squares(solution, column_count)


def _check_least_squares(solution: LeastSquaresSolution, column_count: int) -> None:
    factor = solution.absorbed_factor
    dense_count = column_count - (factor.stop - factor.start if factor else 0)
    _check_moments(solution.moments, dense_count + 1, "groups" if factor else 1)
    if factor is not None:
        check_shapes(factor, level_groups=(column_count - dense_count + factor.has_reference,))
    check_shapes(solution, inverse_cholesky=(dense_count, "kept"))
    group_count, slope_count = (
        len(solution.moments.group_weights),
        solution.inverse_cholesky.shape[1],
    )
    if (covariance := getattr(solution, "covariance", None)) is None:
        return
    for item in (covariance, *getattr(solution, "degenerate_directions", ())):
        check_shapes(
            item,
            mean_factor=("k", group_count),
            cross_covariance=(group_count, slope_count),
            slope_covariance=(slope_count, slope_count),
            signs=("k",),
        )
    if (cluster_df := getattr(solution, "cluster_df", None)) is not None:
        check_shapes(
            cluster_df,
            mean_map=("rows", "columns"),
            expected_covariance=("p", "p"),
            diagonal_blocks=("blocks", "p", "p"),
            couplings=("couplings", "signs", "p"),
            signs=("signs",),
            excess_blocks=("excess", "p", "p"),
        )


def _check_absorbed_effects(effects: AbsorbedEffects, model_spec: ModelSpec) -> None:
    variable_count, tables = model_spec.column_count + 1, effects.cross_tables
    level_counts = [len(key) for key in model_spec.fixed_effect_keys]
    if sorted(effects.factor_order) != list(range(len(level_counts))):
        raise ValueError("its fixed effects do not match its formula")
    _check_moments(effects.total_moments, variable_count, 1)
    if masks := effects.non_singleton_level_masks:
        _check_each_shape("counted_levels", masks, [(count,) for count in level_counts])
    value_shapes: list[_Shape] = []
    entry_counts = []
    for count, basis, slopes in zip(
        level_counts,
        effects.level_bases or [None] * len(level_counts),
        model_spec.expanded_terms.varying_slopes or [VaryingSlopes()] * len(level_counts),
        strict=True,
    ):
        effect_count = len(slopes.variables) + slopes.has_intercept
        if basis is not None:
            check_shapes(
                basis,
                origins=(count + 1, effect_count),
                transforms=(count + 1, effect_count, effect_count),
                is_kept=(count + 1, effect_count),
                level_weights=(count,),
            )
        entry_counts.append(count * effect_count)
        value_shapes.append((variable_count, (count + 1) * effect_count))
    _check_each_shape("values", effects.level_values, value_shapes)
    ordered_counts = [entry_counts[index] for index in effects.factor_order]
    _check_each_shape("weights", tables.level_weights, [(count,) for count in ordered_counts])
    _check_each_shape("pairs", tables.pair_tables, list(combinations(ordered_counts, 2)))
    if tables.slope_masks:
        _check_each_shape("slope_masks", tables.slope_masks, [(n,) for n in ordered_counts])


def _check_equations(solution: MultiEquationSolution, model_spec: ModelSpec) -> None:
    for part_fit, part in zip(solution.part_fits, model_spec.parts, strict=True):
        check_linear_solution(part_fit, part.column_count)
    count = solution.basis.coordinate_slices[-1].stop
    check_shapes(
        solution,
        coordinates=(count,),
        covariance=(count, count),
        flat_directions=(count, "flat"),
        degenerate_directions=(count, "degenerate"),
    )
