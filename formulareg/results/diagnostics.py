"""The diagnostic methods of `Result`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from formulareg.decorators import wrap_public_members
from formulareg.errors import NotAvailableError
from formulareg.model.fit import Fit
lazy from formulareg.inference.diagnostics.assumptions import run_assumption_checks
lazy from formulareg.reporting.diagnosis import Diagnosis, build_diagnosis


@wrap_public_members
class DiagnosticsMixin:
    """Mixin that provides `diagnose`."""

    _fit: Fit

    def diagnose(self) -> Diagnosis:
        """Check the assumptions of the model, and try remedies for those that are violated.

        The checks are for multicollinearity, nonlinearity, heteroscedasticity, normality,
        autocorrelation, clustering, overdispersion, excess zeros and influential observations, as
        far as each is defined for the solver and the family. A mixed model is also checked for
        omitted random slopes, and for the normality of its random effects or, outside the Gaussian
        family, the accuracy of Laplace's approximation. An ordinal, multinomial, zero-inflated or
        hurdle model is checked for separation and too few events, and where they apply, for
        proportional odds and an unneeded zero part.

        Returns
        -------
        Report
            Its `checks` attribute has all checks, and `findings` has those that failed.
        """
        if self._fit.model_spec.by_groups:
            raise NotAvailableError("diagnose() is for one group's fit: fit[key].diagnose()")
        return self._diagnose()

    def _diagnose(self) -> Diagnosis:
        return diagnose_fit(self._fit, {})


def diagnose_fit(
    fit: Fit, base_options: Mapping[str, object], notes: Sequence[str] = ()
) -> Diagnosis:
    """Return the report of `run_assumption_checks`, with `notes`."""
    return build_diagnosis(fit.model_spec.formula, run_assumption_checks(fit, base_options), notes)
