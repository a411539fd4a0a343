"""Errors for random effects whose variance the data cannot identify."""

from collections.abc import Sequence

import numpy as np

from formulareg.design.random_factors import RandomFactor
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import FormulaError
from formulareg.estimation.mixed.chart import FactorStructure
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.messages import format_count, format_list


def check_identified(
    model_spec: ModelSpec,
    structures: Sequence[FactorStructure],
    products: CrossProducts,
    max_effect_count: float,
) -> None:
    """Raise `FormulaError` for a factor with one level, too many effects, or only fixed ones.

    `products` has orthonormal fixed columns. `max_effect_count` is the most effects that a block
    may have in all levels together before they are confounded with the errors.
    """
    for index, (factor, structure) in enumerate(
        zip(model_spec.random_factors, structures, strict=True)
    ):
        name, level_count = factor.label, structure.level_count
        if level_count < 2:
            cause = f"{name} has one level in the rows used"
            raise build_identification_error(model_spec, factor, cause, "Remove the term.")
        total_squares = products.get_effect_products(index).sum(axis=2).diagonal()
        fixed_squares = np.square(products.get_dense_products(index)[:-1]).sum(axis=(0, 2))
        for block in structure.blocks:
            effect_count = (block.stop - block.start) * level_count
            if effect_count > max_effect_count:
                cause = (
                    f"{name} has {format_count(effect_count, 'random effect')} for "
                    f"{format_count(int(max_effect_count) + 1, 'observation')}, so they are "
                    "confounded with the residual error"
                )
                hint = (
                    "Remove a random slope." if effect_count > level_count else "Remove the term."
                )
                raise build_identification_error(model_spec, factor, cause, hint)
            is_fixed = fixed_squares[block] > (1 - 1e-9) * total_squares[block]
            if is_fixed.any():
                labels = format_list(np.array(factor.effect_labels[block])[is_fixed])
                cause = f"the fixed effects already give each level of {name} its own {labels}"
                hint = f"Keep {name} either in the fixed effects or in the random effects."
                raise build_identification_error(model_spec, factor, cause, hint)


def build_identification_error(
    model_spec: ModelSpec, factor: RandomFactor, cause: str, hint: str
) -> FormulaError:
    """Return the error for the variance of `factor`, which points to its term in the formula."""
    message = f"The variance of the random effects is not identified: {cause}."
    return model_spec.expanded_terms.formula.build_error(message, factor.terms[0].node, hint)
