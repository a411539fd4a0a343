"""The periods of an event study, from a term `i(time, treat, ref=)`, and the test of pre-trends."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.data.columns import Level
from formulareg.design.factors import UNSEEN_CODE
from formulareg.design.term_columns import Term
from formulareg.design.transforms.indicators import IndicatorFactor, IndicatorTransform
from formulareg.errors import NotAvailableError, SettingError
from formulareg.formula.tree import wrap_in_backticks
from formulareg.inference.hypothesis.wald import run_hypothesis_test
from formulareg.messages import format_list, format_suggestion
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray


@dataclass(frozen=True)
class EventStudy:
    """A term of `fit` with a coefficient for each period, relative to a reference period.

    Attributes
    ----------
    factor : IndicatorFactor
        The periods. Masks and `times` have an entry for each of its levels.
    column_codes : ndarray of shape (n_columns,)
        The level code of each column of `term`.
    """

    fit: Fit
    term: Term
    factor: IndicatorFactor
    column_codes: IndexArray

    @classmethod
    def from_fit(cls, fit: Fit, term_name: str | None) -> EventStudy:
        """Return the study of the term `term_name`, by default the only one of `fit`.

        Raise `NotAvailableError` if there is none, and `SettingError` if there are several and
        `term_name` does not name one.
        """
        if not (studies := list_event_studies(fit)):
            raise NotAvailableError(
                "An event study requires a term with a reference period and no second factor, "
                "such as i(year, treat, ref=2004), where treat is numeric or boolean."
            )
        if term_name is not None:
            term = fit.model_spec.find_term(str(term_name))
            matches = [study for study in studies if study.term is term]
        else:
            # Beside an interaction with the treatment, i(g, ref=) is only a control.
            matches = [study for study in studies if study.has_treatment] or studies
        if len(matches) != 1:
            labels = format_list(study.term.label for study in studies)
            raise SettingError(
                f"term must name one of the event-study terms, {labels}, but it is {term_name!r}."
            )
        return matches[0]

    @property
    def has_treatment(self) -> bool:
        """Whether the indicators of the periods multiply a variable."""
        node = self.fit.model_spec.expanded_terms.variables[self.term.variables[0]]
        return any(map(self.fit.model_spec.list_node_columns, node.children[1:]))

    @property
    def time_label(self) -> str:
        """The text of the first argument of `i()`."""
        node = self.fit.model_spec.expanded_terms.variables[self.term.variables[0]]
        return node.children[0].text.strip("`")

    @property
    def times(self) -> tuple[FloatArray, str]:
        """The time of each level, and its type.

        The type is "number", "date" for days since 1970, or "label" for the index of other text.
        """
        levels = self.factor.coding.levels
        with suppress(ValueError):
            return np.array(levels, float), "number"
        if self.factor.is_date or all(re.fullmatch(r"\d{4}-\d\d-\d\d", str(x)) for x in levels):
            dates = np.array(levels, "datetime64[us]")
            return (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"), "date"
        return np.arange(len(levels), dtype=float), "label"

    @property
    def reference_mask(self) -> MaskArray:
        """The mask of the levels that `ref` names."""
        return np.array(list(map(self.factor.is_reference, self.factor.coding.levels)))

    @property
    def base_code(self) -> int:
        """The code of the reference level that is nearest to the estimated periods.

        Of several among them, it is the latest. A distant one, such as -1000, is a placeholder
        for units that are never treated.
        """
        times, codes = self.times[0], np.flatnonzero(self.reference_mask)
        estimated_times = times[self.column_codes]
        nearest_times = times[codes].clip(estimated_times.min(), estimated_times.max())
        return int(codes[np.lexsort([-times[codes], np.abs(times[codes] - nearest_times)])[0]])

    def find_period_code(self, level: Level) -> int:
        """Return the code of the period `level`, or raise `SettingError`."""
        coding = self.factor.coding
        if (
            code := coding.find_code(level if isinstance(level, Level) else str(level))
        ) == UNSEEN_CODE:
            hint = format_suggestion(str(level), map(str, coding.levels))
            raise SettingError(f"before is {level!r}, which is not a period. {hint}")
        return code

    def list_earlier_labels(self, code: int) -> list[str]:
        """Return the labels of the coefficients before the level `code` that are not aliased."""
        times, columns = self.times[0], self.term.columns
        is_tested = times[self.column_codes] < times[code]
        is_tested &= ~np.isnan(self.fit.linear_solution.slopes[columns])
        return list(compress(self.fit.model_spec.labels[columns], is_tested))


def list_event_studies(fit: Fit) -> list[EventStudy]:
    """Return a study for each main effect of `fit` that is `i()` of one factor with `ref`."""
    studies = []
    for term in fit.model_spec.terms:
        transform = fit.model_spec.fitted_transforms.get(term.variables[0])
        if isinstance(transform, IndicatorTransform) and len(term.variables) == 1:
            factor, *other_factors = transform.factors
            if not other_factors and any(map(factor.is_reference, factor.coding.levels)):
                codes = [factor.coding.find_code(level) for (level,) in transform.cells]
                studies.append(EventStudy(fit, term, factor, np.array(codes)))
    return studies


def run_pretrend_test(study: EventStudy, before: Level | None = None) -> pd.Series[float]:
    """Return the joint Wald test that the coefficients of the periods before `before` are zero.

    `before` defaults to the reference period. Raise `NotAvailableError` if no earlier period has
    a coefficient.
    """
    code = study.base_code if before is None else study.find_period_code(before)
    period = f"{study.time_label} = {study.factor.coding.levels[code]}"
    if not (labels := study.list_earlier_labels(code)):
        example = format_option_advice(before=study.factor.coding.levels[-1])
        raise NotAvailableError(
            f"No period before {period} has a coefficient, so there are no pre-trends to test. "
            f"If treatment starts later, name its first period, as in {example}."
        )
    hypothesis = ", ".join(f"{wrap_in_backticks(label)} = 0" for label in labels)
    return run_hypothesis_test(study.fit, hypothesis).rename(f"No effect before {period}")
