"""Passes over the rows of a generalized mixed model, and the terms of their likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from formulareg.design.blocks import Block, RandomColumns
from formulareg.estimation.mixed.whitening import MixedBasis
from formulareg.estimation.problem import Problem
from formulareg.families.family import Family
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray

_MAX_CACHED_ELEMENTS = 2**26  # 512 MiB of encoded rows
_MIN_INFORMATION = 1e-200
_LOG_STEP = 1e-3  # of a central difference in the scale parameter


class Rows(NamedTuple):
    """A block with its internal columns; `fixed` has shape (rank, n_rows)."""

    block: Block
    random: Sequence[RandomColumns]
    fixed: FloatArray

    @classmethod
    def from_block(cls, basis: MixedBasis, block: Block) -> Rows:
        """Whiten `block`, and keep only its response, offset and weights."""
        random, dense, _ = basis.whiten_block(block)
        return cls(
            replace(block, values=block.values[-1:].copy(), random_columns=()), random, dense[:-1]
        )

    def compute_random_part(self, modes: Sequence[FloatArray]) -> FloatArray:
        """Return Z b, of shape (n_rows,)."""
        return np.asarray(sum(map(RandomColumns.matvec, self.random, modes, strict=True)))

    def compute_eta(self, coefficients: FloatArray, random_part: FloatArray) -> FloatArray:
        """Return the linear predictor with its offset, of shape (n_rows,)."""
        return self.block.add_offset(coefficients @ self.fixed + random_part)


class RowSource:
    """Runs tasks on the `Rows` of a problem, which it encodes only once if they are in memory."""

    def __init__(self, problem: Problem, basis: MixedBasis) -> None:
        self._problem, self.basis = problem, basis
        design = problem.design
        self.level_counts = [len(factor.key) for factor in design.model_spec.random_factors]
        self._cached_rows: list[Rows] = []
        if (
            design.rows.source.is_in_memory
            and design.rows.row_count * (problem.width + 8) <= _MAX_CACHED_ELEMENTS
        ):
            self._cached_rows = problem.reduce(
                lambda block: [Rows.from_block(basis, block)], min_block_rows=None
            )

    def reduce[T](self, task: Callable[[Rows], T]) -> T:
        """Merge the results of `task` on all rows."""
        if self._cached_rows:
            return merge_all(map(task, self._cached_rows))
        block_task = partial(_run_on_rows, self.basis, task)
        return self._problem.reduce(block_task, min_block_rows=4 * self.level_counts[0])


def _run_on_rows[T](basis: MixedBasis, task: Callable[[Rows], T], block: Block) -> T:
    return task(Rows.from_block(basis, block))


class RowTerms(NamedTuple):
    """Each row's deviance, and three derivatives of its log-likelihood in eta, with its weight.

    `information` is minus the second derivative, and `information_slope` is its derivative.
    """

    deviances: FloatArray
    scores: FloatArray
    information: FloatArray
    information_slope: FloatArray


@dataclass(frozen=True)
class Distribution:
    """A family with its dispersion.

    Its *scale parameter*, if it has one, is the dispersion or the negative binomial's 1 / theta.
    """

    family: Family
    dispersion: float = 1.0

    @property
    def has_scale_parameter(self) -> bool:
        """Whether there is a scale parameter to estimate."""
        return self.family.has_dispersion or bool(self.family.auxiliary_parameters)

    @property
    def scale_parameter(self) -> float:
        """The value of the scale parameter."""
        names = self.family.auxiliary_parameters
        return 1 / float(getattr(self.family, names[0])) if names else self.dispersion

    def with_scale_parameter(self, value: float) -> Distribution:
        """Return the distribution whose scale parameter is `value`."""
        if names := self.family.auxiliary_parameters:
            return Distribution(replace(self.family, **{names[0]: 1 / value}))  # type: ignore[arg-type]
        return Distribution(self.family, value)

    def compute_terms(self, block: Block, eta: FloatArray, has_slope: bool = False) -> RowTerms:
        """Return the terms at `eta`. Their `information_slope` is valid only with `has_slope`."""
        family, response = self.family, block.response
        irls_terms = family.compute_irls_terms(response, eta)
        scores, information, slope = irls_terms.scores, irls_terms.information, np.zeros(0)
        if has_slope or not family.has_canonical_link:
            scores, information, slope = family.compute_score_derivatives(response, eta)
        # It is a divisor. It can be negative, as for a gamma response under the identity link.
        information = np.where(
            np.abs(information) < _MIN_INFORMATION, _MIN_INFORMATION, information
        )
        terms = RowTerms(irls_terms.deviances, scores, information, slope)
        if block.weights is None and self.dispersion == 1:
            return terms
        weights = block.w / self.dispersion
        return RowTerms._make(values * weights if len(values) else values for values in terms)

    def compute_saturated_deviances(self, block: Block) -> FloatArray:
        """Return -2 times each row's log-likelihood at mean y, which `RowTerms.deviances` omit."""
        log_likelihoods = self.family.compute_row_log_likelihoods(
            block, block.response, self.dispersion
        )
        return np.asarray(-2 * log_likelihoods * (1 if block.counts is None else block.counts))

    def differentiate[T: FloatArray](self, function: Callable[[Distribution], T]) -> FloatArray:
        """Return the derivative of `function` of this distribution in its scale parameter."""
        value = self.scale_parameter
        above, below = (
            function(self.with_scale_parameter(value * np.exp(step)))
            for step in (_LOG_STEP, -_LOG_STEP)
        )
        return np.asarray((above - below) / (2 * _LOG_STEP * value))

    def differentiate_terms(self, block: Block, eta: FloatArray) -> FloatArray:
        """Differentiate -2 times the log-likelihood, the score and the information: (3, n_rows)."""

        def compute_terms(distribution: Distribution) -> FloatArray:
            deviances, scores, information, _ = distribution.compute_terms(block, eta)
            return np.array(
                [deviances + distribution.compute_saturated_deviances(block), scores, information]
            )

        return self.differentiate(compute_terms)
