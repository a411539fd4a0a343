"""Dispatch from a plot kind to its chart builder, and figure captions."""

import inspect
from collections.abc import Callable, Mapping, Sequence

from formulareg.errors import NotAvailableError, SettingError
from formulareg.messages import find_close_matches, format_count, format_suggestion
from formulareg.model.fit import Fit
from formulareg.reporting.render.charts import Chart
from formulareg.type_aliases import ColumnNames

# Takes up to two variable names as positional arguments, and keyword-only options.
ChartBuilder = Callable[..., Chart | list[Chart]]

PLOT_KINDS = (
    *("residuals", "histogram", "qq", "scale_location", "leverage", "partial", "fit", "surface"),
    *("calibrators", "coefficients", "importance", "vif", "path", "cv", "loss", "acf"),
    *("means", "correlation", "calibration", "roc", "smooths", "observed"),
    *("added_variable", "cooks", "boxcox", "slopes", "random_effects", "random_effects_qq"),
    *("event_study", "rootogram"),
)
_KIND_ALIASES = {
    "resid": "residuals",
    "hist": "histogram",
    "q_q": "qq",
    "partial_residuals": "partial",
    "curve": "fit",
    "smooth": "smooths",
    "effect": "fit",
    "coef": "coefficients",
    "interaction": "means",
    "corr": "correlation",
    "predicted": "observed",
    "actual": "observed",
    **dict.fromkeys(("av", "avplot", "avplots", "partial_regression"), "added_variable"),
    **dict.fromkeys(("cook", "cooks_d", "cooks_distance"), "cooks"),
    **dict.fromkeys(("slope", "marginal_effects", "simple_slopes"), "slopes"),
    **dict.fromkeys(("qqplot", "qqnorm"), "qq"),
    **dict.fromkeys(("crplot", "crplots", "termplot"), "partial"),
    **dict.fromkeys(("ranef", "caterpillar", "dotplot"), "random_effects"),
    "qqmath": "random_effects_qq",
    "iplot": "event_study",
    "box_cox": "boxcox",
}
# What a fit must be or have, for the kinds that not every fit supports.
_KIND_REQUIREMENTS = {
    **dict.fromkeys(("leverage", "cooks"), "an ols, glm or gam fit, or a selection of terms"),
    **dict.fromkeys(("calibration", "roc"), "the binomial family"),
    "rootogram": "the poisson or negative_binomial family, and no random effects",
    **dict.fromkeys(
        ("partial", "coefficients", "importance", "vif", "means", "slopes"), "coefficients"
    ),
    "added_variable": "an unpenalized least-squares or maximum likelihood fit",
    "boxcox": "an unpenalized least-squares fit",
    "observed": "a family other than binomial",
    "loss": "coefficients, and no family or random effects",
    "path": "a solver with a coefficient path",
    "cv": "a setting that was selected by cross-validation",
    "smooths": "a gam with smooth terms",
    **dict.fromkeys(("random_effects", "random_effects_qq"), "a fit of the mixed solver"),
    "event_study": "coefficients, and a term such as i(year, treat, ref=2004)",
    "calibrators": "a lattice fit",
}


def build_charts(
    builders: Mapping[str, ChartBuilder],
    kind: str,
    variable_names: Sequence[ColumnNames | None],
    options: Mapping[str, object],
    fit: Fit,
) -> list[Chart]:
    """Call the builder for plot `kind`, which may be an alias, and return its charts as a list.

    The builder receives as many `variable_names` as it has positional parameters, and `options` as
    keyword arguments. `fit` is described in error messages.

    Raises
    ------
    SettingError
        If `kind` is unknown, or the builder does not accept a given variable or option.
    NotAvailableError
        If `kind` is in `PLOT_KINDS` but not in `builders`.
    """
    kind = str(kind).lower().replace("-", "_").replace(".", "_")
    kind = _KIND_ALIASES.get(kind, kind)
    available_text = f"The available kinds are {', '.join(builders)}."
    if kind not in builders and kind not in PLOT_KINDS:
        hint = format_suggestion(kind, builders) if find_close_matches(kind, builders) else ""
        raise SettingError(
            f"Unknown kind of plot {kind!r} for this {fit.method} fit. {hint or available_text}"
        )
    if kind not in builders and fit.has_equations:
        title = getattr(fit.family, "title", fit.family.name).lower()
        raise NotAvailableError(f"This {title} model has no {kind} plot. {available_text}")
    if kind not in builders:
        requirement = _KIND_REQUIREMENTS.get(kind, "another solver")
        if fit.model_spec.by_groups:
            requirement = "the fit of a single by= group"
        raise NotAvailableError(
            f"This {fit.method} fit has no {kind} plot, which needs {requirement}. {available_text}"
        )
    parameters = inspect.signature(builders[kind]).parameters
    positional_count = sum(
        parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters.values()
    )
    for name in filter(None, variable_names[positional_count:]):
        expected = format_count(positional_count, "variable") if positional_count else "no variable"
        raise SettingError(f"The {kind} plot takes {expected}. Remove {name!r}.")
    for name in (name for name in options if name not in parameters):
        raise SettingError(f"The option {name} does not apply to the {kind} plot. Remove it.")
    charts = builders[kind](*variable_names[:positional_count], **options)
    return charts if isinstance(charts, list) else [charts]


def format_caption(fit: Fit, charts: list[Chart]) -> str:
    """Return a caption with any sampling notice, the charts' notes, the solver and the formula."""
    sample, prefix = fit.statistics.sampled_rows, ""
    if sample is not None and len(sample) < fit.nobs:
        prefix = f"A random sample of {len(sample):,} of {fit.nobs:,} rows. "
    notes = dict.fromkeys(note for chart in charts for note in chart.notes)
    prefix += "".join(f"{note} " for note in notes)
    return f"{prefix}{fit.method}: {' '.join(fit.model_spec.formula[:400].split())}"
