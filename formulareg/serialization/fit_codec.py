"""Conversion of a `Fit` to and from a JSON-compatible dict in the current format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from formulareg.design.response.response_types import (
    BinaryResponse,
    NominalResponse,
    NumericResponse,
    ResponseType,
    TrialsResponse,
)
from formulareg.design.row_options import RowOptions
from formulareg.design.spec.imputation import build_missing_indicator
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.time.lags import LagSpec, build_shift_rewriter
from formulareg.errors import FormulaRegError, SettingError
from formulareg.estimation.by_groups import ByGroupSolution
from formulareg.estimation.instruments.two_stage import IVSolution
from formulareg.estimation.solution import Solution
from formulareg.families.categorical import CategoricalFamily
from formulareg.formula.expansion import build_by_node, expand_formula
from formulareg.formula.parser import parse_expression, parse_formula
from formulareg.formula.shifts import ShiftedName
from formulareg.formula.terms import Terms
from formulareg.formula.tree import Name, Node, Ones, attach_node
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.messages import format_list
from formulareg.model.back_transform import format_node_label
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.resampling.first_stages import get_first_stages
from formulareg.serialization.array_shapes import check_fit
from formulareg.serialization.redaction import remove_labels, remove_row_labels, summarize_adstocks
from formulareg.serialization.schema import JSONObject
from formulareg.serialization.spec_checks import check_distinct_levels, check_model_spec
from formulareg.serialization.value_codec import decode_value, encode_value
from formulareg.solvers import BUILT_IN_SOLVERS, list_solver_names, load_solver_class

_STATISTICS_BY_KEY = {
    "residual_sums": "residual_sums",
    "likelihoods": "likelihoods",
    "sds": "sds",
    "shares": "level_proportions",
    "smears": "smearing_factors",
    "held_out": "held_out_residuals",
    "ranges": "predictor_bounds",
    "instrument_tests": "instrument_tests",
}
_SPEC_ATTRIBUTES_BY_KEY = {
    "kinds": "column_types",
    "zones": "time_zones",
    "constants": "constants",
    "learnt": "fitted_transforms",
    "shapes": "variable_encodings",
}


def encode_fit(fit: Fit) -> JSONObject:
    """Return `fit` as a JSON-compatible dict, with labels redacted by `remove_labels`.

    Statistics that require the training data are computed now, which may take passes over it.
    Raises `FormulaRegError` if the fit contains a value that cannot be encoded.
    """
    # Compute these before redaction, since encoding the training rows requires every label.
    row_statistics = _encode_row_statistics(fit)
    row_statistics["ranges"] = encode_value(fit.statistics.predictor_bounds)
    held_out_residuals = fit.statistics.held_out_residuals
    first_stages = get_first_stages(fit) if isinstance(fit.solution, IVSolution) else {}
    if fit.training is not None:
        fit = replace(fit, stored_statistics={"smearing_factors": fit.statistics.smearing_factors})
    fit = summarize_adstocks(remove_labels(remove_row_labels(fit)))
    group_fits = fit.stored_groups if isinstance(fit, GroupedFit) else None
    model_spec, terms = fit.model_spec, fit.model_spec.expanded_terms
    return {
        "solver": fit.method,
        "settings": _encode_settings(fit.settings),
        "formula": model_spec.formula,
        "dot": model_spec.dot_columns,
        "intercept": terms.intercept,
        "variables": [[key, node.text] for key, node in terms.variables.items()],
        "offsets": [node.text for node in terms.offsets],
        "terms": [
            {"variables": term.variables, "pieces": term.subterms} for term in model_spec.terms
        ],
        "zero_term_count": len(terms.zero_terms),
        "zero_intercept": terms.zero_intercept,
        "labels": model_spec.labels,
        "functions": sorted(model_spec.functions),
        **{
            key: encode_value(getattr(model_spec, name))
            for key, name in _SPEC_ATTRIBUTES_BY_KEY.items()
        },
        "solution": encode_value(fit.solution),
        "nobs": fit.nobs,
        "notes": fit.data_notes,
        "weights": fit.options.weights,
        "options": {name: value for name, value in vars(fit.options).items() if name != "weights"},
        "history": encode_value(model_spec.lag_spec),
        "by": [[format_node_label(node), isinstance(node, Name)] for node in terms.by],
        "group_levels": encode_value(model_spec.by_groups),
        "effects": [[node.text for node in nodes] for nodes in terms.absorbed_effects],
        "effect_slopes": [
            [[node.text for node in variables], has_intercept]
            for variables, has_intercept in terms.varying_slopes
        ],
        "effect_levels": encode_value(model_spec.absorbed_effects),
        "random_levels": encode_value(model_spec.random_groups),
        "outcomes": _encode_response_type(model_spec.response_type),
        "is_shared": model_spec.is_shared,
        "search": encode_value(fit.search and fit.search.drop_row_values()),
        **row_statistics,
        "smears": encode_value(fit.stored_statistics.get("smearing_factors")),
        "held_out": encode_value(held_out_residuals),
        "first_stages": [
            [label, encode_fit(_restrict_constants(first_stage, model_spec))]
            for label, first_stage in first_stages.items()
        ],
        "groups": [
            group_fit and _encode_row_statistics(group_fit) for group_fit in group_fits or ()
        ],
    }


def _restrict_constants(fit: Fit, redacted_spec: ModelSpec) -> Fit:
    """Return `fit` with only the constants that `redacted_spec` has."""
    constants = {
        name: value
        for name, value in fit.model_spec.constants.items()
        if name in redacted_spec.constants
    }
    return replace(fit, model_spec=replace(fit.model_spec, constants=constants))


def _encode_row_statistics(fit: Fit) -> JSONObject:
    """Encode the statistics that require the training data, which a loaded model lacks."""
    has_likelihoods = fit.is_generalized or fit.solution.reports_deviance
    return {
        "residual_sums": encode_value(
            None if isinstance(fit.family, CategoricalFamily) else fit.statistics.residual_sums
        ),
        "likelihoods": encode_value(
            fit.statistics.likelihoods
            if has_likelihoods and not isinstance(fit, GroupedFit)
            else None
        ),
        "instrument_tests": encode_value(
            fit.statistics.instrument_tests if isinstance(fit.solution, IVSolution) else None
        ),
        "sds": encode_value(fit.statistics.sds if fit.has_coefficients else None),
        "shares": encode_value(
            fit.stored_statistics.get("level_proportions")
            if fit.training is None
            else fit.statistics.level_proportions
        ),
    }


def _restore_row_statistics(fit: Fit, record: JSONObject) -> Fit:
    statistics = {
        name: decode_value(record[key]) for key, name in _STATISTICS_BY_KEY.items() if key in record
    }
    return replace(fit, stored_statistics={**fit.stored_statistics, **statistics})


def _restore_groups(fit: GroupedFit, records: Sequence[JSONObject]) -> GroupedFit:
    """Return `fit` with the fit of each group, whose statistics are in `records`."""
    group_fits = [
        None
        if solution is None
        else _restore_row_statistics(fit.build_group(index, solution, None), record)
        for index, (solution, record) in enumerate(
            zip(fit.solution.solutions, records, strict=True)
        )
    ]
    return replace(fit, stored_groups=group_fits)


def _encode_settings(settings: Mapping[str, object] | None) -> JSONObject | None:
    """Encode solver `settings`, or return None if one cannot be encoded, as with some plug-ins."""
    if settings is None:
        return None
    try:
        return {
            name: encode_value(np.array(value) if isinstance(value, range) else value)
            for name, value in settings.items()
        }
    except FormulaRegError:
        return None


def decode_fit(record: JSONObject, env: Mapping[str, Callable[..., object]]) -> Fit:
    """Return the `Fit`, without training data, that `encode_fit` encoded as `record`.

    `env` supplies the user-defined functions that the formula calls. Raises `SettingError` if one
    of them or a plug-in's solution class is unavailable, and `ValueError` if the solution or the
    column labels are inconsistent with the formula.
    """
    if missing_functions := [name for name in record["functions"] if not callable(env.get(name))]:
        raise SettingError(
            f"The formula calls {format_list(missing_functions)}, but Python functions are not "
            "saved with a model. Pass them to load: load(path, "
            f"env={{{missing_functions[0]!r}: ...}})."
        )
    if record["solver"] not in BUILT_IN_SOLVERS and record["solver"] in list_solver_names():
        load_solver_class(record["solver"])  # importing a plug-in defines its solution class
    lag_spec = decode_value(record.get("history"))
    model_spec = ModelSpec(
        _restore_terms(record, lag_spec),
        tuple(decode_value(term["pieces"]) for term in record["terms"]),
        tuple(record["dot"]),
        functions={name: env[name] for name in record["functions"]},
        **{name: decode_value(record[key]) for key, name in _SPEC_ATTRIBUTES_BY_KEY.items()},
        lag_spec=lag_spec,
        by_groups=decode_value(record.get("group_levels", [])),
        absorbed_effects=decode_value(record.get("effect_levels", [])),
        response_type=_decode_response_type(record.get("outcomes")),
        is_shared=record.get("is_shared", False),
        random_groups=decode_value(record.get("random_levels", [])),
    )
    settings = record["settings"]
    solution = decode_value(record["solution"])
    fit = (GroupedFit if isinstance(solution, ByGroupSolution) else Fit)(
        model_spec,
        solution,
        record["solver"],
        record["nobs"],
        tuple(record["notes"]),
        RowOptions(weights=record["weights"], **_decode_items(record.get("options", {}))),
        None if settings is None else _decode_items(settings),
        search=decode_value(record.get("search")),
    )
    if first_stages := record.get("first_stages"):
        stage_fits = {label: decode_fit(stage, env) for label, stage in first_stages}
        fit = replace(fit, stored_statistics={"first_stages": stage_fits})
    fit = _restore_row_statistics(fit, record)
    if isinstance(fit, GroupedFit):
        fit = _restore_groups(fit, record["groups"])
    if not isinstance(fit.solution, Solution):
        raise ValueError("it has no solution")
    if record["labels"] not in (None, model_spec.labels):  # format 1 stores no labels
        raise ValueError("its design matrix columns differ from those that were saved")
    if record["labels"] is not None:  # migrating format 1 can make two levels equal
        check_distinct_levels(model_spec)
    check_model_spec(model_spec)
    check_fit(fit)
    return fit


def _decode_items(record: JSONObject) -> dict[str, Any]:
    return {name: decode_value(value) for name, value in record.items()}


def _restore_terms(record: JSONObject, lag_spec: LagSpec | None) -> Terms:
    """Rebuild the saved terms without expanding the formula, since expansion rules may change."""
    formula = parse_formula(record["formula"])
    parts = filter(None, (formula.predictors, formula.instrument_part))
    nodes = [node for part in parts for node in part.iter_nodes()]
    predictor_nodes = {node.text: node for node in reversed(nodes)}
    absorbed_nodes = (
        {node.text: node for node in formula.absorbed_effects.iter_nodes()}
        if formula.absorbed_effects
        else {}
    )
    absorbed_nodes["1"] = Ones("1", formula.predictors.span, ())

    def restore_variable(key: str, text: str) -> Node:
        if text in predictor_nodes:
            return predictor_nodes[text]
        if key.startswith("`"):  # a column from the expansion of ".", or of the zero part
            return Name(text, predictor_nodes.get(".", formula.predictors).span, (), key[1:-1])
        name = text.removeprefix("is.na(").removesuffix(")")
        if lag_spec is not None and lag_spec.has_column(name):  # the name may not be an expression
            return build_missing_indicator(ShiftedName(name, formula.predictors.span, (), name))
        # Another indicator that imputation added, or a variable of the zero part.
        return attach_node(parse_expression(text).predictors, formula)

    term_keys = tuple(tuple(term["variables"]) for term in record["terms"])
    main_term_count = len(term_keys) - record.get("zero_term_count", 0)
    terms = Terms(
        formula,
        bool(record["intercept"]),
        term_keys[:main_term_count],
        {key: restore_variable(key, text) for key, text in dict(record["variables"]).items()},
        tuple(predictor_nodes[text] for text in record["offsets"]),
        (),
        tuple(build_by_node(text, is_column, formula) for text, is_column in record.get("by", [])),
        tuple(tuple(absorbed_nodes[text] for text in texts) for texts in record.get("effects", [])),
        varying_slopes=tuple(
            VaryingSlopes(tuple(absorbed_nodes[text] for text in texts), bool(has_intercept))
            for texts, has_intercept in record.get("effect_slopes", [])
        ),
        zero_terms=term_keys[main_term_count:],
        zero_intercept=record.get("zero_intercept"),
    )
    if formula.instrument_part or record.get("random_levels"):
        # Random-effects terms and the instrument part have no saved form.
        expanded = expand_formula(formula.source, tuple(record["dot"]), allow_unencoded_terms=True)
        terms = replace(
            terms,
            random_effects=expanded.random_effects,
            endogenous_terms=expanded.endogenous_terms,
            instrument_terms=expanded.instrument_terms,
            instrument_variables=expanded.instrument_variables,
        )
    if lag_spec is None:
        return terms
    lagged_columns = lag_spec.find_input_types(
        dict.fromkeys([*lag_spec.shifts, *lag_spec.adstocks], "")
    )
    return build_shift_rewriter(
        formula, lagged_columns, decode_value(record["constants"])
    ).rewrite_terms(terms)


def _encode_response_type(response_type: ResponseType) -> object:
    """Return the "outcomes" entry: a binary coding, a record, 2 for two columns of counts, or None."""
    if isinstance(response_type, NominalResponse):
        return encode_value(response_type)
    if isinstance(response_type, BinaryResponse):
        return encode_value(response_type.coding)
    return 2 if isinstance(response_type, TrialsResponse) else None


def _decode_response_type(outcomes: object) -> ResponseType:
    if outcomes is None:
        return NumericResponse()
    if outcomes == 2:
        return TrialsResponse()
    value = decode_value(outcomes)
    return value if isinstance(value, NominalResponse) else BinaryResponse(value)
