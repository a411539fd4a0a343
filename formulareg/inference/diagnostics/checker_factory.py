"""The choice of an assumption checker for a fit."""

from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.equation_checks import EquationChecker
from formulareg.inference.diagnostics.glmm_checks import GeneralizedMixedChecker
from formulareg.inference.diagnostics.instrument_checks import InstrumentChecker
from formulareg.inference.diagnostics.mixed_checks import MixedChecker
from formulareg.inference.diagnostics.residual_checks import ResidualChecker, make_linear_checker
from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
from formulareg.model.fit import Fit


def make_checker(fit: Fit) -> AssumptionChecker:
    """Return the checker that suits the solution and the family of `fit`."""
    if fit.has_equations:
        return EquationChecker(fit)
    if fit.model_spec.has_instruments:
        return InstrumentChecker(fit)
    if fit.is_linearized:
        return make_linear_checker(fit)
    if not is_mixed_fit(fit):
        return ResidualChecker(fit)
    return MixedChecker(fit) if fit.family.is_gaussian_identity else GeneralizedMixedChecker(fit)
