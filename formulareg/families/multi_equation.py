"""The base class of the families whose likelihood has several linear predictors."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Never, Self, override

import numpy as np

from formulareg.data.columns import Level
from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import NotAvailableError
from formulareg.families.family import Family
from formulareg.type_aliases import FloatArray, IndexArray


class Equation(NamedTuple):
    """One linear predictor of a model.

    Attributes
    ----------
    name : str
        Its name in tables of predictions.
    prefix : str
        The text before the labels of its coefficients.
    family : Family
        The family with a single predictor whose coefficients have the same scale.
    part_index : int
        The index of its design in `ModelSpec.parts`.
    has_intercept : bool
        False if the family's constants take the place of the intercept.
    """

    name: str
    prefix: str
    family: Family
    part_index: int = 0
    has_intercept: bool = True


class RowDerivatives(NamedTuple):
    """The log-likelihood of each row, and its derivatives with respect to the row's m predictors.

    Attributes
    ----------
    log_likelihoods : ndarray of shape (n_rows,)
        Not finite if the predictors are invalid.
    scores : sequence of m ndarray of shape (n_rows,)
        The first derivatives.
    information : iterable of m sequences of ndarray of shape (n_rows,)
        Minus the second derivatives, which may be computed on iteration. Row j has the columns 0 to j.
    """

    log_likelihoods: FloatArray
    scores: Sequence[FloatArray] | FloatArray
    information: Iterable[Sequence[FloatArray] | FloatArray]


@dataclass(frozen=True)
class MultiEquationFamily(Family):
    """A distribution that depends on several linear predictors and on constants, such as thresholds.

    In the methods, `eta` has the `equations`, of shape (n_equations, n_rows), and includes any
    offset. `constants` has shape (n_constants,). The *means* are the probability of each level, or
    the expected count alone.
    """

    @property
    @abstractmethod
    def equations(self) -> list[Equation]:
        """The linear predictors. An offset belongs to the first."""

    @property
    def constant_labels(self) -> list[str]:
        """The label of each parameter that is the same in all rows."""
        return []

    @abstractmethod
    def compute_starting_values(self, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return an intercept for each equation, and the constants, from the `sum_responses`."""

    @abstractmethod
    def sum_responses(self, block: Block) -> FloatArray:
        """Return the mergeable totals of `block` that the starting values need."""

    def bind_model(self, model_spec: ModelSpec) -> Self:
        """Return the family for the response of `model_spec`; raise if its formula is unsuitable."""
        return self

    @override
    def list_prediction_labels(self, is_link_scale: bool) -> list[Level]:
        names: list[Level] = [equation.name for equation in self.equations]
        return names if is_link_scale and names != ["fit"] else []

    def adapt_to_responses(self, totals: FloatArray) -> tuple[Self, list[str]]:
        """Return the family to fit to the `sum_responses`, with notes; raise if they are invalid."""
        return self, []

    def select_constants(self, response: FloatArray) -> IndexArray:
        """Return the constants on which each row depends: indices of shape (n_selected, n_rows)."""
        return np.arange(len(self.constant_labels))[:, None].repeat(len(response), axis=1)

    @abstractmethod
    def compute_derivatives(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> RowDerivatives:
        """Differentiate the log-likelihood by the equations, then by the `select_constants`."""

    def compute_log_probabilities(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> FloatArray:
        """Return the log-likelihoods alone, of shape (n_rows,)."""
        return self.compute_derivatives(response, eta, constants).log_likelihoods

    @abstractmethod
    def linearize_means(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the means, of shape (n_means, n_rows), and their derivatives.

        The derivatives have shape (n_means, n_equations + n_constants, n_rows).
        """

    def compute_means(self, eta: FloatArray, constants: FloatArray) -> FloatArray:
        """Return the means alone, of shape (n_means, n_rows)."""
        return self.linearize_means(eta, constants)[0]

    @abstractmethod
    def transform_means(self, means: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `means` on the unbounded scale that `compute_mean` inverts, and the derivatives."""

    def reject_single_predictor(self) -> Never:
        """Raise `NotAvailableError` for an operation that assumes one linear predictor."""
        raise NotAvailableError(
            "This is not available for an ordinal, multinomial, zero-inflated or hurdle model."
        )

    @override
    def compute_variance(self, mean: FloatArray) -> Never:
        self.reject_single_predictor()

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> Never:
        self.reject_single_predictor()

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> Never:
        self.reject_single_predictor()

    @override
    def compute_cdf_bounds(self, block: Block, mean: FloatArray, dispersion: float) -> Never:
        self.reject_single_predictor()
