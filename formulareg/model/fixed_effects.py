"""Validation before, and post-processing after, solving a model with fixed effects."""

from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.design.design import Design
from formulareg.design.rows.row_filter import IncompleteRowsError
from formulareg.design.rows.singletons import Singletons
from formulareg.errors import DataError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.fixed_effects.normal_equations import MAX_INVERTED_LEVELS
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear, Solution
from formulareg.families.binomial import Binomial
from formulareg.families.counts import NegativeBinomial
from formulareg.families.family import Family
from formulareg.families.quasi import QuasiBinomial
from formulareg.formula.editing import replace_fixed_effects_with_random
from formulareg.runtime.arrays import Array
from formulareg.solvers.declarations import build_fixed_effects_error

MIN_ROWS_PER_LEVEL = 10  # on average; with fewer, the incidental parameter bias is large
_INCIDENTAL_BIAS_MESSAGES = {
    QuasiBinomial: "has incidental parameter bias. Use {binomial_option} with "
    "random intercepts: {mixed_formula}",
    Binomial: "has incidental parameter bias, by a factor of two with two rows. Use random "
    "intercepts: {mixed_formula}",
    NegativeBinomial: (
        "overestimates theta, so its standard errors are too small. Use {poisson_options}, or random "
        "intercepts: {mixed_formula}"
    ),
}
_RANK_NOTE = (
    f"With over {MAX_INVERTED_LEVELS:,} fixed-effect levels outside the largest factor, their "
    "rank is an upper bound computed from pairs of factors. The residual degrees of freedom may "
    "be underestimated."
)


def check_rows_per_level(design: Design, family: type[Family]) -> None:
    """Raise `DataError` if all rows are singletons, or the family needs more rows per level.

    Binomial and negative binomial fits need `MIN_ROWS_PER_LEVEL` observations (or binomial trials)
    per level of each fixed effect, on average.
    """
    if not design.singletons.non_singleton_count:
        raise IncompleteRowsError(" ".join(["There are no rows to fit.", *design.build_notes()]))
    if family not in _INCIDENTAL_BIAS_MESSAGES:
        return
    task = partial(_count_trials, design.singletons, family.has_trials)
    trial_count = design.reduce_without_columns(task)
    factor_names = design.model_spec.expanded_terms.absorbed_effect_labels
    for factor_name, is_counted in zip(
        factor_names, design.singletons.non_singleton_level_masks, strict=True
    ):
        if (rows_per_level := trial_count / is_counted.sum()) < MIN_ROWS_PER_LEVEL:
            raise DataError(
                f"{factor_name} has {rows_per_level:.1f} rows per level. With fewer than "
                f"{MIN_ROWS_PER_LEVEL}, a {family.name} fit with fixed effects "
                + _INCIDENTAL_BIAS_MESSAGES[family].format(
                    mixed_formula=replace_fixed_effects_with_random(
                        design.model_spec.original_terms
                    ),
                    binomial_option=format_option_advice(family="binomial"),
                    poisson_options=format_option_advice(family="poisson", cluster=factor_name),
                )
            )


def attach_fixed_effects(solution: Solution, problem: Problem) -> Linear:
    """Return `solution` with its `absorbed_effects`, including prior weights and singleton masks.

    Adds a note if their rank is only an upper bound. Raises `SettingError`
    unless `solution` is `Linear` with the squared loss.
    """
    design = problem.design
    if not isinstance(solution, Linear) or solution.loss != "squared":
        raise build_fixed_effects_error(f"The {problem.solver_name} solver")
    absorbed_effects = solution.absorbed_effects or problem.compute_absorbed_effects()
    assert isinstance(absorbed_effects, AbsorbedEffects)
    if isinstance(solution, LinearizedSolution) and not solution.family.is_gaussian_identity:
        task = partial(_sum_prior_weights, list(map(len, design.model_spec.absorbed_effects)))
        absorbed_effects = absorbed_effects.with_prior_weights(design.reduce_without_columns(task))
    if design.singletons.singleton_count or solution.separation is not None:
        absorbed_effects = replace(
            absorbed_effects, non_singleton_level_masks=design.singletons.non_singleton_level_masks
        )
    notes = () if absorbed_effects.cross_tables.is_rank_exact else (_RANK_NOTE,)
    return replace(solution, absorbed_effects=absorbed_effects, notes=(*solution.notes, *notes))


def _sum_prior_weights(level_counts: list[int], block: Block) -> tuple[Array, ...]:
    """Return the total weight by level, as an array of shape (n_levels,) per fixed effect."""
    pairs = zip(block.fixed_effect_codes, level_counts, strict=True)
    return tuple(
        1.0 * np.bincount(codes, block.weights, level_count) for codes, level_count in pairs
    )


def _count_trials(singletons: Singletons, is_binomial: bool, block: Block) -> float:
    """Count the observations, or binomial trials, in the rows that are not singletons."""
    trials = np.ones(len(block)) if block.counts is None else block.counts
    if is_binomial and (block.trials is not None or (block.response % 1).any()):
        trials = block.w
    return float(trials @ singletons.is_non_singleton(block.fixed_effect_codes))
