"""Assumption checks of a generalized linear mixed model."""

from functools import cached_property, partial
from itertools import combinations
from typing import cast, override

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.errors import FormulaRegError
from formulareg.estimation.glm.solution import linearize_block
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.inference.diagnostics.checks import Check
from formulareg.inference.diagnostics.clustering import read_candidate_columns
from formulareg.inference.diagnostics.glm_checks import CountChecker, sum_count_statistics
from formulareg.inference.diagnostics.mixed_checks import MixedChecker
from formulareg.resampling.refit import refit_model
from formulareg.type_aliases import FloatArray

REFERENCE_NODE_COUNT = 25
# Laplace's approximation is poor if quadrature moves an estimate by more than either of these.
_MAX_COEFFICIENT_SHIFT = 0.5  # in standard errors
_MAX_DEVIATION_CHANGE = 0.1  # relative to the effect's standard deviation, or to 1 if that is less
_MIN_KURTOSIS_WEIGHT = 1e-3  # bounds the kurtosis of separated rows
_MAX_IDENTIFIER_COLUMNS = 12


class GeneralizedMixedChecker(CountChecker, MixedChecker):
    """Assumption checks of a generalized mixed model, from its conditional working residuals."""

    solution: GeneralizedMixedSolution

    @override
    def sum_block_statistics(self, block: Block, batch: Batch) -> FloatArray:
        # The modes absorb part of each residual, so tests without leverages would have no power.
        variances = np.nan_to_num(self.solution.predict_with_variance(block)[1])
        working_block = linearize_block(self.solution, block)
        leverages = working_block.w / (1 if block.counts is None else block.counts) * variances
        return sum_count_statistics(self.solution, block, leverages.clip(0, 1 - 1e-9))

    @property
    @override
    def dispersion_estimate(self) -> tuple[float, float]:
        pearson_chi2, df = self.count_statistics[7:]
        return float(pearson_chi2 / df), 1.0

    @cached_property
    @override
    def error_moments(self) -> tuple[float, FloatArray | float]:
        sample, family = self.sample, self.fit.family
        # Overdispersion must not pass for slopes that vary.
        variance = max(sample.min_variance, float(np.mean(sample.pearson_residuals**2)))
        if family.has_dispersion:
            return variance, 6 * self.solution.dispersion * (family.name == "gamma")
        # That of a Poisson count. It is an upper bound for a binomial one.
        kurtosis = 1 / np.maximum(sample.weights, _MIN_KURTOSIS_WEIGHT)
        return variance, kurtosis + 6 / getattr(family, "theta", np.inf)

    @property
    def can_use_quadrature(self) -> bool:
        """Whether the fit used Laplace's approximation, and has one scalar random effect."""
        return self.solution.node_count == 1 and sum(map(len, self.solution.modes)) == 1

    def check_laplace_approximation(self) -> Check:
        """Compare the estimates with those of quadrature. It requires `can_use_quadrature`."""
        make_check = partial(Check, "Laplace error", "shift / SE")
        try:
            refit = refit_model(self.fit, {"quadrature": REFERENCE_NODE_COUNT})
        except FormulaRegError:
            return make_check(np.nan, None, "quadrature failed")
        laplace, exact = self.solution, cast(GeneralizedMixedSolution, refit.solution)
        loadings = exact.basis.loadings
        errors = np.sqrt(np.vecdot(loadings @ exact.fixed_covariance, loadings))
        changes = np.r_[exact.intercept - laplace.intercept, exact.slopes - laplace.slopes]
        shift = float(np.nanmax(np.abs(changes) / np.where(errors > 0, errors, np.inf)))
        old_sd, new_sd = (fit.random_covariances[0].item() ** 0.5 for fit in (laplace, exact))
        # The internal basis makes this independent of the units of a random slope.
        unit = abs(exact.basis.random_transforms[0].item()) * exact.mean_weight**0.5
        change = abs(new_sd - old_sd) / max(new_sd, unit)
        if shift < _MAX_COEFFICIENT_SHIFT and change < _MAX_DEVIATION_CHANGE:
            return make_check(shift, None, "quadrature agrees")
        finding = (
            "Laplace's approximation is poor. Quadrature changes the random effect's standard "
            f"deviation from {old_sd:.3g} to {new_sd:.3g}, and a coefficient by {shift:.2f} "
            "standard errors."
        )
        return make_check(shift, None, "quadrature differs", max(shift, change), finding)

    def find_row_identifier(self) -> tuple[str, ...]:
        """Return one to three discrete columns whose values identify each row, or else ()."""
        rows = read_candidate_columns(self.fit)[0]
        response_columns = self.fit.model_spec.list_node_columns(
            *filter(None, [self.fit.model_spec.original_terms.formula.response])
        )
        frame = pd.DataFrame(
            {
                name: pd.factorize(column.values)[0]
                for name, column in rows.columns.items()
                if name not in (*response_columns, self.fit.options.weights)
                and column.missing_mask is None
                and (
                    column.kind == "factor"
                    or (column.kind == "number" and not (column.values % 1).any())
                )
            }
        )
        names = frame.nunique().nlargest(_MAX_IDENTIFIER_COLUMNS).index
        candidates = (subset for size in (1, 2, 3) for subset in combinations(names, size))
        return next((subset for subset in candidates if not frame.duplicated(subset).any()), ())
