"""The types of response, and how each becomes the numbers that a solver fits."""

from dataclasses import dataclass

import numpy as np

from formulareg.data.columns import Batch, Column, Level
from formulareg.design.factors import FactorCoding
from formulareg.design.interpreter import Interpreter
from formulareg.errors import DataError
from formulareg.formula.tree import Node
from formulareg.messages import format_count
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray

NO_TRIALS_REASON = "with no trials"


@dataclass(frozen=True)
class NumericResponse:
    """A column of numbers, which under a binomial family are proportions of events."""

    outcome_labels = (0, 1)

    def encode_column(self, column: Column) -> tuple[FloatArray, None]:
        """Return the numbers, of shape (n_rows,), and None for the trials."""
        return column.to_float64(), None

    def describe_event(self, response_label: str) -> str:
        """Return a description of the event whose probability a binomial fit models."""
        return response_label


@dataclass(frozen=True)
class BinaryResponse:
    """A factor with two levels, of which the second is the event."""

    coding: FactorCoding

    @property
    def outcome_labels(self) -> tuple[object, ...]:
        """The labels of the non-event and the event."""
        return tuple(self.coding.levels)

    def encode_column(self, column: Column) -> tuple[FloatArray, None]:
        """Return 1 for the event and 0 otherwise, of shape (n_rows,), and None for the trials.

        Raise `DataError` for any other level.
        """
        factor = column.factor
        codes = self.coding.build_code_map(factor).take(factor.values)
        if codes.min() < 0:
            failure_level, success_level = self.coding.levels
            raise DataError(
                f"The response must be {failure_level!r} or {success_level!r}, but has "
                f"{factor.to_numpy()[codes.argmin()]!r}."
            )
        return codes.astype(float), None

    def describe_event(self, response_label: str) -> str:
        """Return a description of the event, such as "default = Yes"."""
        return f"{response_label} = {self.coding.levels[1]}"


@dataclass(frozen=True)
class TrialsResponse:
    """Two columns of counts, written as `cbind(successes, failures)`."""

    outcome_labels = ("failure", "success")

    def encode_column(self, column: Column) -> tuple[FloatArray, FloatArray]:
        """Return the proportion of successes and the number of trials, each of shape (n_rows,).

        Raise `DataError` if a count is negative.
        """
        if negative_count := int(np.count_nonzero((column.values < 0).any(axis=0))):
            raise DataError(
                "The count of successes or failures is negative in "
                f"{format_count(negative_count, 'row')}."
            )
        trials = column.values.sum(axis=0)
        return column.values[0] / np.where(trials > 0, trials, 1), trials

    def describe_event(self, response_label: str) -> str:
        """Return a description of the event, which the counts do not name."""
        return "a success"


@dataclass(frozen=True)
class NominalResponse:
    """A factor with any number of levels, which is encoded as their codes.

    Attributes
    ----------
    coding : FactorCoding
        The observed levels.
    empty_levels : tuple
        The levels that were declared, but have no rows.
    """

    coding: FactorCoding
    empty_levels: tuple[Level, ...] = ()

    @property
    def outcome_labels(self) -> tuple[object, ...]:
        """The observed levels."""
        return tuple(self.coding.levels)

    def encode_column(self, column: Column) -> tuple[FloatArray, None]:
        """Return each row's code, or -1 for an unknown level, and None for the trials."""
        factor = column.factor
        return np.maximum(self.coding.build_code_map(factor).take(factor.values), -1.0), None

    def describe_event(self, response_label: str) -> str:
        """Return the name of the response, since no level is the event."""
        return response_label


@dataclass(frozen=True)
class OrdinalResponse(NominalResponse):
    """A `NominalResponse` whose levels have an order."""


type ResponseType = NumericResponse | BinaryResponse | TrialsResponse | NominalResponse

NUMERIC_RESPONSES: frozenset[type[ResponseType]] = frozenset({NumericResponse})
BINOMIAL_RESPONSES = NUMERIC_RESPONSES | {BinaryResponse, TrialsResponse}


@dataclass(frozen=True, eq=False)
class HasTrialsPredicate:
    """A row predicate that drops zero-trial rows of a `cbind(successes, failures)` response."""

    interpreter: Interpreter
    response: Node

    def __call__(self, batch: Batch) -> Array:
        """Return a boolean mask, of shape (n_rows,), of the rows with a nonzero count."""
        return np.asarray(self.interpreter.evaluate_column(self.response, batch).values.any(axis=0))
