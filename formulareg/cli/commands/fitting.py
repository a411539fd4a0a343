"""REPL commands that fit a formula, or refit the current model with other terms or settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import cast

import formulareg as fr
from formulareg.cli.arguments import (
    ROW_OPTIONS,
    Keywords,
    format_settings,
    parse_setting_value,
    reject_unused_arguments,
)
from formulareg.cli.codegen import (
    DATA_VARIABLE,
    PythonCode,
    format_call,
    format_model_lookup,
    show_table,
)
from formulareg.cli.commands.data import get_lag_options
from formulareg.cli.fit_settings import (
    COVARIANCE_SETTINGS,
    ZERO_PART_SETTINGS,
    find_discarded_settings,
    parse_fit_settings,
    reset_conflicting_settings,
)
from formulareg.cli.line_parser import split_arguments, split_formula
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState, StateChanges
from formulareg.errors import FormulaRegError, SettingError
from formulareg.solvers import load_solver_class
lazy from formulareg.cli.commands.zero_part import find_zero_setting, split_zero_terms
lazy from formulareg.formula.editing import update_formula
lazy from formulareg.formula.expansion import expand_formula
lazy from formulareg.formula.parser import parse_formula
lazy from formulareg.formula.tree import Name, has_dot
lazy from formulareg.results.base import choose_update_solver, get_fit
lazy from formulareg.solvers.default_solver import choose_solver, resolve_solver


def generate_model_name(state: SessionState) -> str:
    """Return the first unused name in the sequence m1, m2, and so on."""
    return next(name for number in count(1) if (name := f"m{number}") not in state.models)


def build_model_changes(state: SessionState, name: str, result: fr.Result) -> StateChanges:
    """Return the state changes that store `result` as `name` and make it the current model."""
    return {"models": state.models | {name: result}, "current_name": name}


def collect_fit_options(state: SessionState) -> Keywords:
    """Return the session's solver, settings and row options, as keywords of `fr.fit`."""
    solver_option = {} if state.solver is None else {"solver": state.solver}
    return solver_option | state.settings | state.options


def fit_formula(state: SessionState, text: str, name: str | None = None) -> CommandOutcome:
    """Fit the formula in `text`, show its summary, and store it as `name` or a generated name.

    A formula whose response is absent or contains a dot updates the current model. Any other is
    fitted to the current data with the session's solver and options. Settings after the formula
    apply to this fit only.
    """
    formula, raw_settings = split_formula(text)
    if (response := parse_formula(formula).response) is None or has_dot(response):
        return update_model(state, formula, raw_settings, name)
    data = state.require_data()
    solver_name = resolve_solver(state.solver, formula) or choose_solver(formula)
    settings = parse_fit_settings(raw_settings, solver_name, data.names)
    options = (state.options if "solver" in settings else collect_fit_options(state)) | settings
    fit_code = format_call("fr.fit", formula, DATA_VARIABLE, **options)
    with _suggest_complete_line(formula, formula):
        return _store_model(state, fr.fit(formula, data, **options), fit_code, name)


@contextmanager
def _suggest_complete_line(line: str, formula: str) -> Iterator[None]:
    """If an error recommends a solver, add to its message `line` followed by that solver.

    Typed alone, `solver=NAME` would refit the previous model, and not the one that failed.
    `formula` is that of the failed fit. With a smooth or random effects, glm cannot fit it.
    """
    try:
        yield
    except FormulaRegError as error:
        advice = re.search(r"\bsolver=(\w+)(?: \w+=\w+)*", str(error))
        if advice and (advice[1] != "glm" or choose_solver(formula) == "ols"):
            error.args = (f"{error}\nType: {line}, {advice[0]}",)
        raise


def handle_update(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Refit the current model with the formula, the settings, or both in `text`."""
    if not text:
        raise SettingError("update needs a formula or a setting, such as: update cov_type=HC3")
    formula, raw_settings = split_formula(text)
    if not state.models and not formula:
        raise SettingError(
            f"There is no model to refit. Type a formula before the settings, as in: y ~ x, {text}"
        )
    return update_model(state, formula, raw_settings)


def update_model(
    state: SessionState, formula: str, raw_settings: dict[str, str], name: str | None = None
) -> CommandOutcome:
    """Refit the current model with `raw_settings`, and with `formula` unless it is empty.

    The new model is stored as `name` or a generated name. If only the terms change, a nested test
    follows the summary.
    """
    model = state.get_model()
    column_names = [*(model.data if model.has_rows else state.require_data()).names]
    fit = get_fit(model)
    new_formula = update_formula(fit.model_spec.original_terms, formula) if formula else None
    solver_name = choose_update_solver(fit, new_formula or model.formula, ())
    settings = parse_fit_settings(raw_settings, solver_name, [*column_names, *state.definitions])
    settings = reset_conflicting_settings(model, settings)
    data_kwargs, data_code = _prepare_update_data(state, formula, settings)
    # A dot in the model's formula would gain a new column, or lose one that a setting names.
    has_column_setting = not settings.keys().isdisjoint(["cluster", "folds", *ROW_OPTIONS])
    if (data_kwargs or has_column_setting) and has_dot(parse_formula(model.formula).predictors):
        formula = formula or ". ~ ."
    args = [formula] if formula else []
    with _suggest_complete_line(f"update {formula or '. ~ .'}", new_formula or model.formula):
        result = model.update(formula or None, **data_kwargs, **settings)
    fit_code = format_call(
        f"{format_model_lookup(state.current_name)}.update",
        *args,
        **dict.fromkeys(data_kwargs, data_code),
        **settings,
    )
    outcome = _store_model(state, result, fit_code, name)
    if discarded_settings := find_discarded_settings(model, settings, result):
        warning = (
            f"The {result.method} solver starts from its default settings, "
            f"without {format_settings(discarded_settings)}."
        )
        return replace(outcome, message=f"{warning}\n{outcome.message}")
    if settings or len({parse_formula(fit.formula).response_text for fit in (model, result)}) > 1:
        return outcome
    return _append_nested_test(outcome, state, result)


def _store_model(
    state: SessionState, result: fr.Result, fit_code: str, name: str | None
) -> CommandOutcome:
    """Return an outcome that shows the summary of `result`, and makes it the current model."""
    name = name or generate_model_name(state)
    outcome = show_table(
        result.summary(),
        "fit.summary()",
        f"fit = {fit_code}",
        changes=build_model_changes(state, name, result),
        message=f"Stored as {name}.",
    )
    return replace(outcome, code=(*outcome.code, f"{format_model_lookup(name)} = fit"))


def _prepare_update_data(
    state: SessionState, formula: str, settings: Keywords
) -> tuple[Keywords, PythonCode]:
    """Return the `data` keyword argument for `update`, if one is needed, and the data's code.

    A model is normally refitted on its own training data. If `formula` or `settings` use a column
    that was defined after the fit, all such columns are added to that data. A model without
    training data uses the session's data.
    """
    if not (model := state.get_model()).has_rows:
        return {"data": state.require_data()}, DATA_VARIABLE
    new_definitions = {
        name: text for name, text in state.definitions.items() if name not in model.data.names
    }
    roots = parse_formula(formula).top_level_nodes if formula else ()
    formula_names = {
        node.name for root in roots for node in root.iter_nodes() if isinstance(node, Name)
    }
    settings_text = " ".join(map(str, settings.values()))
    if not any(
        name in formula_names or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", settings_text)
        for name in new_definitions
    ):
        return {}, DATA_VARIABLE
    model_data_code = PythonCode(f"{format_model_lookup(state.current_name)}.data")
    options = get_lag_options(state)
    data = fr.transform(model.data, new_definitions, **options)
    data_code = PythonCode(format_call("fr.transform", model_data_code, new_definitions, **options))
    return {"data": data}, data_code


def _append_nested_test(
    outcome: CommandOutcome, state: SessionState, result: fr.Result
) -> CommandOutcome:
    """Extend `outcome` with a nested test of the current model and `result` on their common rows.

    Only OLS, GLM and mixed models are tested. If `fr.anova` rejects the pair, the outcome's message
    gives the reason.
    """
    models = state.get_model(), result
    testable_classes = fr.OLSResult | fr.GLMResult | fr.MixedResult | fr.MultiEquationResult
    if not all(isinstance(model, testable_classes) for model in models):
        return outcome
    test_name = "F test" if all(isinstance(model, fr.OLSResult) for model in models) else "test"
    try:
        table = fr.anova(*models, common_rows=True)
    except FormulaRegError as error:
        return replace(outcome, message=f"No nested {test_name}. {error}\n{outcome.message}")
    heading = f"\nNested {test_name}, on the {table.attrs['nobs']:,} rows that both models use:"
    test_outcome = show_table(
        table, f"fr.anova({format_model_lookup(state.current_name)}, fit, common_rows=True)"
    )
    # The test precedes the last line, which may store the new model under the old one's name.
    *fit_code, store_code = outcome.code
    return replace(
        outcome,
        content=(*outcome.content, heading, *test_outcome.content),
        code=(*fit_code, format_call("print", heading), *test_outcome.code, store_code),
    )


def handle_add(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Refit the current model with additional terms, or fixed effects if `text` starts with `|`."""
    if not text:
        raise SettingError("add needs terms, such as: add Age + I(Age^2)")
    if (outcome := _update_zero_part(state, "+", text)) is not None:
        return outcome
    terms, separator, absorbed_terms = (
        text.partition("|") if text.startswith("|") else (text, "", "")
    )
    return fit_formula(state, f". ~ . | . + {absorbed_terms}" if separator else f". ~ . + {terms}")


def _update_zero_part(state: SessionState, operator: str, text: str) -> CommandOutcome | None:
    """Add or drop the terms in `text`, by `operator`, if one has the prefix `zero:`, or return None."""
    model = state.get_model()
    if text.startswith("|") or (setting_name := find_zero_setting(model)) is None:
        return None
    if (formulas := split_zero_terms(model, operator, text)) is None:
        return None
    count_formula, zero_formula = formulas
    outcome = update_model(state, count_formula, {setting_name: zero_formula})
    return _append_nested_test(
        outcome, state, outcome.changes["models"][outcome.changes["current_name"]]
    )


def handle_drop(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Refit the current model without some terms, or fixed effects if `text` starts with `|`."""
    if not text:
        raise SettingError("drop needs terms, such as: drop Age")
    if text.startswith("|"):
        return fit_formula(state, f". ~ . | . - ({text[1:]})")
    if (outcome := _update_zero_part(state, "-", text)) is not None:
        return outcome
    model, expanded = state.get_model(), expand_formula(f"~ {text}", allow_unencoded_terms=True)
    model_terms = get_fit(model).model_spec.original_terms
    instrument_keys = set(map(frozenset, model_terms.instrument_terms))
    instruments = [term for term in expanded.terms if frozenset(term) in instrument_keys]
    dropped_terms = [
        model.term(expanded.format_term(term)) for term in expanded.terms if term not in instruments
    ]
    for effect in expanded.random_effects:
        if effect.key not in (model_effect.key for model_effect in model_terms.random_effects):
            raise SettingError(f"{effect} is not a term of {model.formula}.")
        dropped_terms.append(str(effect))
    formula = " - ".join([". ~ .", *dropped_terms, *(offset.text for offset in expanded.offsets)])
    if model_terms.instrument_terms:  # subtracting a term from a part without it has no effect
        formula += " - ".join([" | .", *dropped_terms])
        formula += " - ".join([" ~ .", *map(expanded.format_term, instruments)])
    return fit_formula(state, formula)


def handle_step(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Run a stepwise search from the current model, and refit the selected terms as a new model.

    The refit is an ordinary fit, so `add` and `drop` apply to it. It keeps the family, link and
    covariance settings of the current model.
    """
    names, raw_options = split_arguments(text)
    reject_unused_arguments("step", names)
    model, stepwise_class = state.get_model(), load_solver_class("stepwise")
    # With a zero part, stepwise raises an error instead of searching among other models.
    settings = {
        key: value
        for key, value in model.settings.items()
        if key in ("family", "link", *ZERO_PART_SETTINGS) and value
    }
    settings |= {
        key: parse_setting_value(stepwise_class, key, value) for key, value in raw_options.items()
    }
    covariance_settings = {
        key: value
        for key, value in model.settings.items()
        if key in COVARIANCE_SETTINGS and value not in (None, "nonrobust")
    }
    search_result = cast("fr.SelectionResult", model.update(solver="stepwise", **settings))
    search_code = format_call(
        f"{format_model_lookup(state.current_name)}.update", solver="stepwise", **settings
    )
    path_outcome = show_table(search_result.path, "search.path", f"search = {search_code}")
    outcome = _store_model(
        state,
        search_result.refit(None, **covariance_settings),
        format_call("search.refit", **covariance_settings),
        None,
    )
    return replace(
        outcome,
        content=(*path_outcome.content, *outcome.content),
        code=(*path_outcome.code, *outcome.code),
    )
