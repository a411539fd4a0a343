"""The solver for mixed models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.estimation.mixed.linear_fit import fit_linear_mixed_model
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.families.registry import require_likelihood, resolve_family
from formulareg.formula.terms import TermType
from formulareg.solvers.settings import (
    FAMILY_HELP,
    LINK_HELP,
    check_boolean,
    check_integer,
    setting,
)
lazy from formulareg.estimation.glmm.fit import fit_generalized_mixed_model

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_QUADRATURE_NODES = 100


@dataclass(frozen=True)
class Mixed:
    """Mixed model with random effects, such as `(1 | subject)`, in the syntax of R's lme4.

    Maximizes the restricted (REML) or the full likelihood over the variances of the random effects.
    Outside the Gaussian family it maximizes Laplace's approximation, or adaptive quadrature.
    """

    family: str = setting("gaussian", FAMILY_HELP)
    link: str | None = setting(None, LINK_HELP)
    reml: bool = setting(True, "whether a linear mixed model maximizes the restricted likelihood")
    quadrature: int = setting(1, "the number of Gauss-Hermite nodes; 1 is Laplace's approximation")

    treats_weights_as_trials: ClassVar[bool] = True
    accepted_terms: ClassVar[frozenset[TermType]] = frozenset({TermType.RANDOM_EFFECTS})
    title: ClassVar[str] = "Mixed-Effects"

    def __post_init__(self) -> None:
        check_boolean("reml", self.reml)
        check_integer("quadrature", self.quadrature, 1, MAX_QUADRATURE_NODES)
        require_likelihood(
            self.family,
            "A mixed model",
            f"For overdispersion, use {format_option_advice(family='negative_binomial')} or a random "
            f"intercept for each row. For penalized quasi-likelihood, use "
            f"{format_option_advice(solver='gam')}.",
        )
        family = resolve_family(self.family, self.link)
        if family.has_trials and family.has_boundary:
            raise SettingError(
                f"A binomial mixed model cannot have link={self.link!r}, because a normal random "
                f"effect would give probabilities above 1. Use {format_option_advice(link='logit')}."
            )
        if family.is_gaussian_identity and self.quadrature > 1:
            raise SettingError(
                f"quadrature={self.quadrature} has no effect on a linear mixed model, whose "
                "likelihood is exact. Omit it, or set family."
            )

    def solve(self, problem: Problem) -> MixedSolution:
        """Estimate the variances, the fixed effects and the random effects of `problem`."""
        if not (model_spec := problem.design.model_spec).random_factors:
            formula = model_spec.expanded_terms.formula
            raise formula.build_error(
                "A mixed model requires a random-effects term.",
                formula.predictors,
                "Add one, such as (1 | subject), or fit the formula by ols or glm.",
            )
        if (family := resolve_family(self.family, self.link)).is_gaussian_identity:
            return fit_linear_mixed_model(problem, self.reml)
        return fit_generalized_mixed_model(problem, family, self.quadrature)
