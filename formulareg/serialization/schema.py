"""The record types of the saved format, with their tags and field names.

Tags and saved field names are part of the format and must not change, whereas classes and their
attributes can be moved or renamed. A record may gain a field that has a default. Any other change
requires a new format version and a migration.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

# An object of a model file. The type of each value depends on its key.
type JSONObject = dict[str, Any]

_SOLUTION_FIELDS = "facts objective notes tuned attributes cv family"
_LINEAR_FIELDS = (
    f"{_SOLUTION_FIELDS} intercept slopes relations=dependencies path effects=absorbed_effects "
    "loss separation unbounded=unbounded_mask unidentified=unidentified_mask"
)
_LEAST_SQUARES_FIELDS = (
    f"{_LINEAR_FIELDS} moments whitener=inverse_cholesky centred=is_centered "
    "absorbed=absorbed_factor ssr exact=is_exact alias_notes covariance cov_type lags=max_lag "
    "df_tests=df_inference blind_spots=degenerate_directions correction=small_sample_correction "
    "mixed_fit cluster_df"
)

# Maps each tag to ("module:Class", space-separated fields). A field is written as its saved key, or
# as "key=attribute" if the attribute has a different name.
RECORDS = {
    "factor": (
        "design.factors:FactorCoding",
        "levels scheme averaged_levels is_reference_declared",
    ),
    "statistic": ("design.transforms.scaling:StatisticTransform", "value"),
    "scaled": ("design.transforms.scaling:ScaleTransform", "centre=center scale"),
    "cut": (
        "design.transforms.scaling:CutTransform",
        "breaks names=labels right=is_right_closed include_lowest numbered=returns_codes",
    ),
    "imputed": ("design.transforms.missing:ImputeTransform", "value=fill_value"),
    "relabelled": (
        "design.transforms.levels:RelabelTransform",
        "known=training_coding targets=target_levels for_unseen=unseen_level "
        "for_missing=missing_level",
    ),
    "crossed": ("design.transforms.levels:InteractionTransform", "names=level_names separator"),
    "indicators": ("design.transforms.indicators:IndicatorTransform", "factors cells proportions"),
    "indicator factor": (
        "design.transforms.indicators:IndicatorFactor",
        "coding references kept_levels is_date",
    ),
    "cell factor": ("design.transforms.indicators:CellFactorTransform", "cell_names"),
    "polynomial": (
        "design.transforms.polynomials:PolynomialBasis",
        "degree origins scales shifts start=constant_term",
    ),
    "spline": (
        "design.transforms.splines:BSplineBasis",
        "knots degree combinations=coefficients outside=extrapolation",
    ),
    "cardinal spline": (
        "design.transforms.cardinal_splines:CardinalSpline",
        "knots cyclic=is_cyclic means=column_means",
    ),
    "margin": (
        "design.transforms.smooths:MarginalBasis",
        "spline shapes=eigenvectors roughness=penalty_eigenvalues asked=requested_k",
    ),
    "smooth": ("design.transforms.smooths:SmoothBasis", "margins means=column_means"),
    "random levels": ("design.transforms.smooths:RandomEffectBasis", ""),
    "radial basis": ("design.transforms.basis_expansions:RadialBasis", "centres=centers widths"),
    "wavelets": (
        "design.transforms.basis_expansions:WaveletBasis",
        "family levels=level_count low=lower_bound high=upper_bound",
    ),
    "clock": (
        "design.time.time_frequency:TimeFrequency",
        "unit step origin tick=tick_size code=time_code",
    ),
    "history": (
        "design.time.lags:LagSpec",
        "clock=time_frequency units=unit_columns shifts inputs=input_types adstocks",
    ),
    "adstock": (
        "design.time.adstock:Adstock",
        "expression decay input_types history last_summarized_period",
    ),
    "panel series": ("design.time.adstock:PanelSeries", "unit_labels unit_codes periods values"),
    "groups": (
        "estimation.by_groups:ByGroupSolution",
        f"{_SOLUTION_FIELDS} cells=group_ids sizes=observation_counts members=solutions is_fitted "
        "rsquared coefficients errors=standard_errors scales redacted_count",
    ),
    "moments": (
        "estimation.moments:Moments",
        "count=observation_count weight=group_weights origin shift cross",
    ),
    "cluster df": (
        "estimation.covariance.cluster_df:ClusterDegreesOfFreedom",
        "mean_map expected_covariance own_blocks=diagonal_blocks couplings signs dominant_count "
        "excess_blocks",
    ),
    "covariance": (
        "estimation.covariance_matrix:Covariance",
        "means_root=mean_factor cross=cross_covariance slopes=slope_covariance signs",
    ),
    "labels": (
        "design.rows.group_codes:GroupCodes",
        "levels cells=combination_ids is_named=is_labeled",
    ),
    "cross-tables": (
        "estimation.fixed_effects.normal_equations:CrossTables",
        "weights=level_weights pairs=pair_tables slope_masks",
    ),
    "fixed effects": (
        "estimation.fixed_effects.projection:AbsorbedEffects",
        "order=factor_order tables=cross_tables values=level_values moments=total_moments "
        "prior_weights counted_levels=non_singleton_level_masks has_tabulated_rank level_bases",
    ),
    "level basis": (
        "estimation.fixed_effects.level_basis:LevelBasis",
        "origins transforms is_kept level_weights has_intercept",
    ),
    "separation": (
        "estimation.separation:Separation",
        "rules observation_count column_rank effects_rank=fixed_effects_rank conflicts "
        "aliasing=dependency_fit",
    ),
    "direction": (
        "estimation.separation:SeparatingDirection",
        "threshold level_values intercept slopes",
    ),
    "separated cells": (
        "estimation.separation:SeparatedCells",
        "factors=factor_indices components cells=cell_ids signs",
    ),
    "search": (
        "solvers.selection.search_record:SelectionRecord",
        "solver_name settings path_index selected rejected forced",
    ),
    "absorbed factor": (
        "estimation.least_squares.solution:AbsorbedFactor",
        "start stop groups=level_groups",
    ),
    "relations": ("estimation.solution:LinearDependencies", "constants vectors tolerances"),
    "path": (
        "estimation.solution:CoefficientPath",
        "setting values intercepts columns=column_indices slopes losses",
    ),
    "cv curve": ("estimation.solution:CVCurve", "setting values mse se chosen=selected_index"),
    "residual sums": (
        "model.residual_sums:ResidualSums",
        "response=response_moments powers=power_sums steps=squared_difference_sum "
        "first=first_residual last=last_residual absolute=absolute_sum largest=max_absolute "
        "log_weights=log_weight_sum",
    ),
    "linear": ("estimation.solution:Linear", _LINEAR_FIELDS),
    "least squares": (
        "estimation.covariance.linearized_solution:OLSSolution",
        _LEAST_SQUARES_FIELDS,
    ),
    "two stages": (
        "estimation.instruments.two_stage:IVSolution",
        f"{_LEAST_SQUARES_FIELDS} within_tss",
    ),
    "instrument tests": (
        "estimation.instruments.instrument_tests:InstrumentTests",
        "endogenous_labels instrument_labels first_stage_coefficients first_stage_tests "
        "conditional_statistics endogeneity_test overidentification_statistic anderson_rubin",
    ),
    "anderson-rubin": (
        "estimation.instruments.anderson_rubin:AndersonRubinTest",
        "estimate unit coefficients covariances df_denominator",
    ),
    "generalised": (
        "estimation.glm.solution:GLMSolution",
        f"{_LEAST_SQUARES_FIELDS} deviance steps=iteration_count",
    ),
    "additive": (
        "solvers.additive.solution:GAMSolution",
        f"{_LEAST_SQUARES_FIELDS} deviance steps=iteration_count penalty smoothing_df",
    ),
    "mixed": (
        "estimation.mixed.solution:MixedSolution",
        f"{_LINEAR_FIELDS} modes basis products loadings covariance_root block_sizes "
        "error_variance llf is_restricted",
    ),
    "penalized mixed": (
        "estimation.mixed.penalized:PenalizedMixedSolution",
        f"{_LINEAR_FIELDS} modes basis products loadings covariance_root block_sizes "
        "error_variance llf is_restricted penalty has_satterthwaite_df",
    ),
    "generalized mixed": (
        "estimation.glmm.solution:GeneralizedMixedSolution",
        f"{_LINEAR_FIELDS} modes basis products loadings covariance_root block_sizes "
        "error_variance llf is_restricted dispersion node_count covariance_derivatives "
        "is_identified",
    ),
    "mixed basis": ("estimation.mixed.whitening:MixedBasis", "least_squares random_transforms"),
    "mixed products": (
        "estimation.mixed.cross_products:CrossProducts",
        "gram level_sums pair_sums",
    ),
    "cell sums": ("estimation.mixed.cross_products:CellSums", "cell_ids sums"),
    "gaussian": ("families.continuous:Gaussian", "link"),
    "binomial": ("families.binomial:Binomial", "link"),
    "poisson": ("families.counts:Poisson", "link"),
    "negative binomial": ("families.counts:NegativeBinomial", "link theta"),
    "gamma": ("families.continuous:Gamma", "link"),
    "quasibinomial": ("families.quasi:QuasiBinomial", "link"),
    "quasipoisson": ("families.quasi:QuasiPoisson", "link"),
    "tweedie": ("families.quasi:Tweedie", "link power"),
    "ordinal": ("families.categorical:Ordinal", "link levels empty_codes"),
    "multinomial": ("families.categorical:Multinomial", "link levels"),
    "zero-inflated": ("families.excess_zeros:ZeroInflated", "link count_family"),
    "hurdle": ("families.excess_zeros:Hurdle", "link count_family"),
    "nominal response": ("design.response.response_types:NominalResponse", "coding empty_levels"),
    "ordinal response": ("design.response.response_types:OrdinalResponse", "coding empty_levels"),
    "equations": (
        "estimation.multi_equation.solution:MultiEquationSolution",
        f"{_SOLUTION_FIELDS} part_fits coordinates covariance flat_directions degenerate_directions "
        "llf iteration_count cov_type max_lag",
    ),
    "likelihoods": (
        "model.likelihoods:Likelihoods",
        "deviance null_deviance pearson=pearson_chi2 llf weight=total_weight",
    ),
    "penalized": ("solvers.solutions:PenalizedSolution", f"{_LINEAR_FIELDS} alpha effective_df"),
    "stagewise": ("solvers.solutions:StagewiseSolution", f"{_LINEAR_FIELDS} steps effective_df"),
    "selected": (
        "solvers.solutions:SelectedSolution",
        f"{_LINEAR_FIELDS} members=term_masks ranks losses aic bic chosen=selected_index",
    ),
    "robust": (
        "solvers.solutions:RobustSolution",
        f"{_LINEAR_FIELDS} errors=standard_errors df_resid loadings covariance",
    ),
    "descent": ("solvers.solutions:DescentSolution", f"{_LINEAR_FIELDS} learning_rate steps"),
    "local": (
        "solvers.local.solution:LocalSolution",
        f"{_SOLUTION_FIELDS} values weights robustness=robustness_weights axes=distance_columns "
        "labels scales degree kernel=kernel_name neighbours=neighbor_count "
        "stretch=radius_multiplier bandwidths",
    ),
    "lattice": (
        "solvers.lattices.lattice:LatticeSolution",
        f"{_SOLUTION_FIELDS} starts=column_starts keypoints calibrators size=lattice_size "
        "order=interaction_order coefficients smoothness",
    ),
}
_TAGS_BY_CLASS_PATH = {f"formulareg.{class_path}": tag for tag, (class_path, _) in RECORDS.items()}


def get_record_tag(cls: type) -> str | None:
    """Return the tag of `cls` in `RECORDS`, or None. Subclasses do not inherit a tag."""
    return _TAGS_BY_CLASS_PATH.get(f"{cls.__module__}:{cls.__name__}")


def resolve_record_class(tag: str) -> type:
    """Import and return the class for `tag`, raising `KeyError` if the tag is unknown."""
    cls: type = resolve_name(f"formulareg.{RECORDS[tag][0]}")
    return cls


@cache
def parse_record_fields(tag: str) -> dict[str, str]:
    """Return the mapping from saved keys to attribute names for the record `tag`."""
    name_pairs = (field.split("=") for field in RECORDS[tag][1].split())
    return {names[0]: names[-1] for names in name_pairs}
