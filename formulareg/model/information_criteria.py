"""AIC and BIC of a generalized, mixed or multi-equation model."""

from formulareg.model.fit import Fit
lazy from formulareg.estimation.mixed.solution import MixedSolution


def compute_information_criterion(
    fit: Fit, penalty_per_df: float, likelihood_scale: float = 1.0
) -> float:
    """Return `penalty_per_df` * k - 2 * `likelihood_scale` * llf: AIC for 2, and BIC for log(n).

    k counts the coefficients and any thresholds, theta, and variances of random effects. It counts
    the dispersion only in a mixed model, as in lme4.
    """
    parameter_count: float
    if fit.has_equations:
        llf, parameter_count = fit.equation_solution.llf, len(fit.equation_solution.coordinates)
    elif fit.has_cov_type:
        llf, auxiliary_count = fit.statistics.likelihoods.llf, len(fit.family.auxiliary_parameters)
        parameter_count = fit.linearized_solution.parameter_count + auxiliary_count
    else:
        assert isinstance(fit.solution, MixedSolution)
        llf, parameter_count = fit.solution.llf, fit.solution.parameter_count
    return penalty_per_df * parameter_count - 2 * likelihood_scale * llf
