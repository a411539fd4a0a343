"""The regression table that compares several fitted models side by side."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import cast

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.term_columns import ZERO_PREFIX, Term
from formulareg.errors import SettingError
from formulareg.families.categorical import CategoricalFamily
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.families.family import Family
from formulareg.inference.marginal.estimates import as_name_list
from formulareg.messages import format_count, format_suggestion
from formulareg.model.fit import Fit
from formulareg.reporting.fixed_effects import list_fixed_effect_names
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import (
    Cell,
    Notes,
    ReportTable,
    is_nan,
)
from formulareg.reporting.scales import get_link_scale_name, get_ratio_name
from formulareg.reporting.summaries import (
    MAX_UNCOLLAPSED_COLUMNS,
    explain_missing_coefficient,
    find_parametric_coefficients,
)
from formulareg.reporting.table_options import TableOptions
from formulareg.type_aliases import ColumnNames, FloatArray

_MAX_UNCOLLAPSED_ROWS, _MIN_COLLAPSED_LEVELS = 25, 5


@dataclass(frozen=True)
class ComparisonOptions:
    """The validated display options of `compare`.

    Attributes
    ----------
    keep, drop : list of str or None
        Names of the terms or coefficients to show and to hide.
    labels : mapping of str to str
        Display text by variable, term or coefficient name.
    table : TableOptions
        The scale, digits and significance stars.
    """

    keep: list[str] | None
    drop: list[str] | None
    labels: Mapping[str, str]
    table: TableOptions

    @classmethod
    def from_arguments(
        cls, keep: ColumnNames | None, drop: ColumnNames | None, labels: object, table: TableOptions
    ) -> ComparisonOptions:
        """Normalize the arguments of `compare`, and raise `SettingError` if one is invalid."""
        if not isinstance(labels, Mapping | None):
            raise SettingError(
                'labels must map names to display text, such as {"TV": "Television"}, '
                f"not {labels!r}."
            )
        keep, drop = (None if names is None else as_name_list(names) for names in (keep, drop))
        display_labels = {str(name): str(text) for name, text in (labels or {}).items()}
        return cls(keep, drop, display_labels, table)

    def translate_label(self, label: str) -> str:
        """Return the display text of `label`, or without an exact match, rename its variables."""
        if label in self.labels or not self.labels:
            return self.labels.get(label, label)
        name_pattern = "|".join(map(re.escape, sorted(self.labels, key=len, reverse=True)))
        # The second alternative skips bracketed factor levels, which may equal a variable's name.
        pattern = rf"(?<![\w.])(?:{name_pattern})(?![\w.])|\[[^\]]*\]"
        return re.sub(pattern, lambda match: self.labels.get(match[0], match[0]), label)


def build_comparison_report(
    fits: Sequence[Fit],
    fit_statistics: Sequence[Mapping[str, Cell]],
    coefficient_tests: Sequence[Mapping[str, FloatArray] | None],
    model_names: list[str],
    options: ComparisonOptions,
) -> Report:
    """Build a table of coefficients and statistics with one column for each of `fits`.

    Parameters
    ----------
    fits : sequence of Fit
        The models to compare.
    fit_statistics : sequence of mapping
        The goodness-of-fit statistics of each model, by row label.
    coefficient_tests : sequence of mapping or None
        The "se" and "pvalue" arrays of each model, of shape (n_coefficients,), or None for a model
        without standard errors.
    model_names : list of str
        The column headings.
    options : ComparisonOptions
        The row selection, display labels and number format.

    Raises
    ------
    SettingError
        If `options` has a name that is in none of the models, or if it exponentiates coefficients
        that are not logarithms.
    """
    fit_estimates = list(map(_collect_estimates, fits, coefficient_tests, strict=True))
    labels = _select_visible_labels(fits, fit_estimates, options)
    _validate_labels(fits, options)
    rows = [
        row
        for label in labels
        for row in _build_coefficient_rows(label, fits, fit_estimates, options)
    ]
    scale_rows = _build_scale_rows(fits, model_names, options.table)
    indicator_rows = _build_indicator_rows(fits, labels, options)
    separator_indices = {len(rows), len(rows) + len(indicator_rows)}
    rows += [*indicator_rows, *scale_rows, *_build_footer_rows(fits, fit_statistics, options)]
    notes = [
        f"{name}: {fit.model_spec.formula}" for name, fit in zip(model_names, fits, strict=True)
    ]
    notes += [
        f"{name}: {fit.search.note}"
        for name, fit in zip(model_names, fits, strict=True)
        if fit.search
    ]
    if any(isinstance(fit.family, ExcessZeroFamily) for fit in fits):
        notes.append(
            f"A coefficient with the prefix {ZERO_PREFIX} is in the logistic model of a structural "
            "zero (zero-inflated) or of a positive count (hurdle)."
        )
    if any(coefficient_tests):
        notes += options.table.build_error_notes()
    if len({(fit.nobs, fit.response_label, fit.options.weights) for fit in fits}) > 1:
        notes.append(
            "The models differ in their rows, response or weights, so their fit statistics are not "
            "comparable."
        )
    notes += _list_reml_notes(fits)
    params = [
        {label: estimate[0] for label, estimate in estimates.items()} for estimates in fit_estimates
    ]
    table = ReportTable(
        ["", *model_names],
        rows,
        options.table.build_formatters(map(options.translate_label, labels)),
        rule_indices=sorted(separator_indices - {0}),
        use_row_formatters=True,
    )
    data = {"params": dict(zip(model_names, params, strict=True))}
    return options.table.apply_digits(Report("Model Comparison", "", [table, Notes(notes)], data))


def _list_reml_notes(fits: Sequence[Fit]) -> list[str]:
    """Return a note if restricted likelihoods make the information criteria not comparable."""
    uses_reml = [getattr(fit.solution, "is_restricted", False) for fit in fits]
    if not any(uses_reml) or (
        all(uses_reml) and len({frozenset(fit.coefficient_labels) for fit in fits}) == 1
    ):
        return []
    return [
        "The AIC and BIC of a REML fit are comparable only with those of REML fits that have the "
        f"same fixed effects. Refit with {format_option_advice(reml=False)} to compare them."
    ]


def _build_scale_rows(
    fits: Sequence[Fit], model_names: Sequence[str], options: TableOptions
) -> list[list[Cell]]:
    """Return a row that names the scale of each model's estimates, unless none is transformed."""
    if not any(fit.has_parameters for fit in fits):
        options.check_no_coefficients(fits[0])
    scale_names: list[Cell] = [
        (get_ratio_name(fit, f"model {name}") if options.exponentiate else get_link_scale_name(fit))
        if fit.has_parameters
        else None
        for fit, name in zip(fits, model_names, strict=True)
    ]
    return [["Scale", *scale_names]] if any(scale_names) else []


# Maps a coefficient label to [estimate, standard error, p-value].
_EstimatesByLabel = dict[str, list[float]]


def _collect_estimates(fit: Fit, tests: Mapping[str, FloatArray] | None) -> _EstimatesByLabel:
    """Return the estimates outside smooths, with NaN for SEs and p-values if `tests` is None."""
    if not fit.has_parameters:
        return {}
    table = np.full((3, len(fit.coefficient_labels)), np.nan)
    table[0] = fit.coefficients
    if tests is not None:
        table[1:] = tests["se"], tests["pvalue"]
    return dict(
        compress(
            zip(fit.coefficient_labels, table.T.tolist(), strict=True),
            find_parametric_coefficients(fit),
        )
    )


def _build_coefficient_rows(
    label: str,
    fits: Sequence[Fit],
    fit_estimates: Sequence[_EstimatesByLabel],
    options: ComparisonOptions,
) -> list[list[Cell]]:
    """Return the row of estimates for `label`, and a row of standard errors if any fit has one."""
    value_row: list[Cell] = [options.translate_label(label)]
    se_row: list[Cell] = [""]
    for fit, estimates in zip(fits, fit_estimates, strict=True):
        value, standard_error, pvalue = estimates.get(label, [np.nan] * 3)
        if is_nan(value):
            value_row.append(
                explain_missing_coefficient(fit, fit.coefficient_labels.index(label))
                if label in estimates
                else None
            )
        else:
            value_row.append(options.table.build_estimate_cell(value, pvalue))
        se_row.append(options.table.build_error_cell(value, standard_error))
    has_errors = any(cell is not None for cell in se_row[1:])
    return [value_row, se_row] if has_errors else [value_row]


def _list_fit_terms(fits: Sequence[Fit]) -> list[tuple[Fit, Term]]:
    return [(fit, term) for fit in fits for term in fit.model_spec.terms]


def _select_visible_labels(
    fits: Sequence[Fit], fit_estimates: Sequence[_EstimatesByLabel], options: ComparisonOptions
) -> list[str]:
    """Return the labels of the coefficients to show, in display order.

    `options.keep` and `options.drop` take precedence. Without them, a table of more than
    `_MAX_UNCOLLAPSED_ROWS` coefficients hides wide terms and those that are zero in every fit.
    """
    labels = list(dict.fromkeys(label for estimates in fit_estimates for label in estimates))
    if options.keep is not None or options.drop is not None:
        kept_labels = (
            labels if options.keep is None else _resolve_labels(fits, labels, options.keep, "keep")
        )
        hidden_labels = set(_resolve_labels(fits, labels, options.drop or [], "drop"))
        return [label for label in kept_labels if label not in hidden_labels]
    if len(labels) <= _MAX_UNCOLLAPSED_ROWS:
        return labels
    wide_terms = (
        (fit, term)
        for fit, term in _list_fit_terms(fits)
        if _has_many_levels(fit, term) or term.column_count > MAX_UNCOLLAPSED_COLUMNS
    )
    hidden_labels = {label for fit, term in wide_terms for label in fit.list_term_labels(term)}
    if hidden_labels:
        # The intercept refers to the reference levels of the hidden factors.
        hidden_labels.add("Intercept")
    hidden_labels |= {
        label
        for label in labels
        if not any(label in estimates and estimates[label][0] for estimates in fit_estimates)
    }
    return [label for label in labels if label not in hidden_labels]


def _has_many_levels(fit: Fit, term: Term) -> bool:
    return (
        not fit.model_spec.list_numeric_columns(term)
        and term.column_count + 1 >= _MIN_COLLAPSED_LEVELS
    )


def _resolve_labels(
    fits: Sequence[Fit], labels: list[str], names: list[str], option_name: str
) -> list[str]:
    """Expand the term or coefficient `names` to coefficient labels, without duplicates.

    Raise `SettingError`, citing `option_name`, for a name that is in none of `fits`.
    """
    matched_labels: list[str] = []
    for name in map(str, names):
        terms = [
            (fit, term) for fit in fits if (term := fit.model_spec.find_term(name)) is not None
        ]
        if (
            not terms
            and name not in labels
            and not any(name in list_fixed_effect_names(fit) for fit in fits)
        ):
            hint = format_suggestion(
                name, [*(term.label for _, term in _list_fit_terms(fits)), *labels[:1000]]
            )
            raise SettingError(
                f"{option_name} has {name!r}, which is in none of the models. {hint}"
            )
        matched_labels += [label for fit, term in terms for label in fit.list_term_labels(term)]
        matched_labels += [name] if name in labels else []
    return [
        label
        for label in dict.fromkeys(matched_labels)
        if any(label in fit.coefficient_labels for fit in fits)
    ]


def _validate_labels(fits: Sequence[Fit], options: ComparisonOptions) -> None:
    """Raise `SettingError` if a key of `options.labels` names nothing in any of `fits`."""
    if not options.labels:
        return
    valid_names = [
        name
        for fit in fits
        for name in (*fit.model_spec.column_types, *fit.model_spec.variable_labels.values())
    ]
    valid_names += [name for fit in fits for name in (fit.response_label, *fit.coefficient_labels)]
    valid_names += [term.label for _, term in _list_fit_terms(fits)]
    valid_names += [name for fit in fits for name in list_fixed_effect_names(fit)]
    for name in options.labels:
        if name not in valid_names:
            hint = format_suggestion(name, valid_names[:1000])
            raise SettingError(f"labels has {name!r}, which is in none of the models. {hint}")


def _build_indicator_rows(
    fits: Sequence[Fit], labels: list[str], options: ComparisonOptions
) -> list[list[Cell]]:
    """Return a Yes/No row for each fixed effect, and each hidden factor term or wide term.

    A term is hidden if none of its coefficients is in `labels`.
    """
    visible_labels, fits_by_label = set(labels), dict[str, list[Fit]]()
    for fit, term in _list_fit_terms(fits):
        model_spec = fit.model_spec
        is_notable = (
            model_spec.list_factor_keys(term) or term.column_count > MAX_UNCOLLAPSED_COLUMNS
        )
        if (
            is_notable
            and not model_spec.is_smooth(term)
            and fit.has_parameters
            and visible_labels.isdisjoint(fit.list_term_labels(term))
        ):
            name = ":".join(model_spec.unwrap_factor(key).text.strip("`") for key in term.variables)
            fits_by_label.setdefault(
                options.labels.get(term.label) or options.translate_label(name), []
            ).append(fit)
    for fit in fits:
        for name in list_fixed_effect_names(fit):
            fits_by_label.setdefault(options.translate_label(name), []).append(fit)
    return [
        [name, *("Yes" if fit in containing_fits else "No" for fit in fits)]
        for name, containing_fits in fits_by_label.items()
    ]


def _build_footer_rows(
    fits: Sequence[Fit], fit_statistics: Sequence[Mapping[str, Cell]], options: ComparisonOptions
) -> list[list[Cell]]:
    """Return the rows of model details and fit statistics, omitting those empty for all fits."""
    cv_curves = [fit.solution.cv for fit in fits]
    statistic_labels = dict.fromkeys(label for statistics in fit_statistics for label in statistics)
    labels = sorted(statistic_labels, key=_rank_statistic)
    rows: list[list[Cell]] = [
        ["Dep. Variable", *(options.translate_label(fit.response_label) for fit in fits)],
        ["Solver", *(fit.method for fit in fits)],
        [
            "Family",
            *(_format_family(fit.family) if fit.is_generalized else None for fit in fits),
        ],
        ["Standard errors", *map(_format_covariance_type, fits)],
        ["No. Observations", *(fit.nobs for fit in fits)],
        *([label, *(statistics.get(label) for statistics in fit_statistics)] for label in labels),
    ]
    if not all(fit.has_cov_type or fit.has_equations for fit in fits):
        rows.append(
            [
                "Training MSE",
                *map(_compute_training_mse, fits),
            ]
        )
    tuning_label = (
        "Tuning CV deviance" if any(fit.is_generalized for fit in fits) else "Tuning CV MSE"
    )
    cv_errors = (
        None if curve is None else float(curve.mse[curve.selected_index]) for curve in cv_curves
    )
    rows.append([tuning_label, *cv_errors])
    return [row for row in rows if any(cell is not None for cell in row[1:])]


def _compute_training_mse(fit: Fit) -> float | None:
    if isinstance(fit.family, CategoricalFamily):
        return None
    return fit.statistics.residual_sums.compute_error_metrics()["mse"]


def _format_family(family: Family) -> str:
    if isinstance(family, ExcessZeroFamily):
        return f"{family.title.lower()} {family.name}"
    return f"{family.name}, {family.link}"


def _rank_statistic(label: str) -> int:
    """Return the sort key of a footer row: random effects first, and information criteria last."""
    ranks = {
        "Method": 0,
        "No. Groups ": 1,
        "sd": 2,
        "cor": 3,
        "sd(Residual)": 4,
        "AIC": 6,
        "BIC": 6,
    }
    return ranks.get(label, ranks.get(label.partition("(")[0], 5))


def _format_covariance_type(fit: Fit) -> str | None:
    if not (fit.has_cov_type or fit.has_equations):
        return None
    solution = fit.equation_solution if fit.has_equations else fit.linearized_solution
    if "No. Clusters" in solution.facts:
        cluster = cast(str | Sequence[str], (fit.settings or {}).get("cluster", "(cluster)"))
        cluster_suffix = "" if cluster == "(cluster)" else f" by {', '.join(as_name_list(cluster))}"
        name = "clustered" if solution.cov_type == "cluster" else solution.cov_type
        return f"{name}{cluster_suffix} ({solution.facts['No. Clusters']})"
    if solution.max_lag is not None:
        return f"{solution.cov_type} ({format_count(solution.max_lag, 'lag')})"
    return solution.cov_type.replace("nonrobust", "classical")


def tabulate_tuned_settings(tuned: Mapping[str, object]) -> dict[str, Cell]:
    """Return a cell for each tuned setting by label, or for each entry if it is a mapping."""
    cells: dict[str, Cell] = {}
    for name, value in tuned.items():
        if isinstance(value, Mapping):
            cells |= tabulate_tuned_settings({f"{name} of {key}": value[key] for key in value})
        else:
            value = value.item() if isinstance(value, np.generic) else value
            cells[name] = value if isinstance(value, int | float | None) else str(value)
    return cells
