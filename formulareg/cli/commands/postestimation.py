"""REPL commands that show the estimates and tests of a fitted model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import formulareg as fr
from formulareg.cli.arguments import (
    FLAG_OPTIONS,
    Keywords,
    ParsedValue,
    extract_flags,
    format_value,
    parse_mapping,
    parse_options,
    parse_value,
    reject_unused_arguments,
)
from formulareg.cli.codegen import (
    format_call,
    format_model_code,
    format_model_lookup,
    show_first_rows,
    show_table,
)
from formulareg.cli.line_parser import split_arguments, strip_quotes
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState
from formulareg.errors import SettingError
from formulareg.messages import validate_choice

COEFFICIENT_OPTIONS = ("alpha", "exponentiate")
CONFINT_OPTIONS = (*COEFFICIENT_OPTIONS, "method")
SUMMARY_OPTIONS = (*COEFFICIENT_OPTIONS, "digits", "stars")


def get_result_member(result: fr.Result, name: str) -> Any:
    """Return a member that only some result classes have. The others raise an explanatory error."""
    return getattr(result, name)


def call_result_method(
    state: SessionState, model_name: str | None, method: str, /, *args: object, **kwargs: object
) -> CommandOutcome:
    """Show the table that `method` of the model `model_name`, or the current model, returns."""
    value = get_result_member(state.get_model(model_name), method)(*args, **kwargs)
    return show_table(
        value, format_call(f"{format_model_code(model_name)}.{method}", *args, **kwargs)
    )


def parse_model_and_options(
    state: SessionState, command: str, text: str, valid_options: Sequence[str] = ()
) -> tuple[str, Keywords]:
    """Return the model name in `text`, or "" if it has none, and its `valid_options`."""
    if text in state.models:
        return text, {}
    names, raw_options = split_arguments(text)
    raw_options |= extract_flags(names, FLAG_OPTIONS.intersection(valid_options))
    reject_unused_arguments(command, names[1:])
    return "".join(names), parse_options(command, raw_options, valid_options)


def handle_result_method(
    method: str, valid_options: Sequence[str], state: SessionState, text: str, output: OutputConfig
) -> CommandOutcome:
    """Show the table that `method` returns for the model named in `text`, or the current model."""
    model_name, options = parse_model_and_options(state, method, text, valid_options)
    return call_result_method(state, model_name, method, **options)


def handle_summary(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show a model's summary, with no rows collapsed if it is written to a data file."""
    model_name, options = parse_model_and_options(state, "summary", text, SUMMARY_OPTIONS)
    if Path(output.file or "").suffix.lower() in (".csv", ".tsv", ".json", ".xlsx"):
        options["fold"] = False
    return call_result_method(state, model_name, "summary", **options)


def handle_coef(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show a model's coefficient table, or only the estimates if it has no `coef_table`."""
    model_name, options = parse_model_and_options(state, "coef", text, COEFFICIENT_OPTIONS)
    if hasattr(model := state.get_model(model_name), "coef_table") or options:
        return call_result_method(state, model_name, "coef_table", **options)
    if isinstance(model, fr.GroupedResult):
        return show_table(model.params, f"{format_model_code(model_name)}.params")
    return show_table(
        get_result_member(model, "params").rename("coef"),
        f"{format_model_code(model_name)}.params.rename('coef')",
    )


def handle_result_attribute(
    attribute: str, state: SessionState, text: str, output: OutputConfig
) -> CommandOutcome:
    """Show the table `attribute` of the model named in `text`, or of the current model."""
    model_name, _ = parse_model_and_options(state, attribute, text)
    table = get_result_member(state.get_model(model_name), attribute)
    return show_table(table, f"{format_model_code(model_name)}.{attribute}")


def _parse_key_and_model(
    state: SessionState, command: str, text: str
) -> tuple[list[str], str | None]:
    """Parse the arguments `[KEY] [MODEL]` into a list of at most one key, and the model's name."""
    names, raw_options = split_arguments(text)
    model_name = names.pop() if names and names[-1] in state.models else None
    reject_unused_arguments(command, [*names[1:], *raw_options])
    return names, model_name


def handle_random_effects(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the conditional modes of the grouping factor in `text`, by default the first."""
    names, model_name = _parse_key_and_model(state, "random_effects", text)
    tables = get_result_member(state.get_model(model_name), "random_effects")
    label = names[0] if names else next(iter(tables))
    code = f"{format_model_code(model_name)}.random_effects[{label!r}]"
    outcome = show_first_rows(tables[label], code, output)
    other_labels = [] if names else list(tables)[1:]
    hints = [
        f"For {other_label}, type: random_effects {format_value(other_label)} {model_name or ''}"
        for other_label in other_labels
    ]
    return replace(outcome, message="\n".join([outcome.message, *map(str.rstrip, hints)]).strip())


def handle_first_stage(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the summary of the first stage of the regressor in `text`, by default the first."""
    names, model_name = _parse_key_and_model(state, "first_stage", text)
    stages = get_result_member(state.get_model(model_name), "first_stage")
    label = names[0] if names else next(iter(stages))
    validate_choice("endogenous regressor", label, list(stages))
    code = f"{format_model_code(model_name)}.first_stage[{label!r}].summary()"
    return show_table(stages[label].summary(), code)


def handle_confint(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the confidence intervals of a model's coefficients."""
    model_name, options = parse_model_and_options(state, "confint", text, CONFINT_OPTIONS)
    bound_columns = ["lower", "upper"]
    if "method" in options:
        table = get_result_member(state.get_model(model_name), "conf_int")(**options)
        code = format_call(f"{format_model_code(model_name)}.conf_int", **options)
        return show_table(
            table.set_axis(bound_columns, axis=1), f"{code}.set_axis({bound_columns}, axis=1)"
        )
    table = get_result_member(state.get_model(model_name), "coef_table")(**options)[bound_columns]
    table_code = format_call(f"{format_model_code(model_name)}.coef_table", **options)
    return show_table(table, f"{table_code}[{bound_columns}]")


def handle_anova(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the ANOVA table of one model, or compare several nested models on their common rows.

    For one model, the type of sums of squares is given as `type=2` or as a bare number.
    """
    names, settings = split_arguments(text)
    if len(model_names := [name for name in names if not name.isdigit()]) > 1:
        reject_unused_arguments("anova", [*settings, *filter(str.isdigit, names)])
        table = fr.anova(*map(state.get_model, model_names), common_rows=True)
        code = format_call("fr.anova", *map(format_model_lookup, model_names), common_rows=True)
        message = f"On the {table.attrs['nobs']:,} rows that all the models use."
        return show_table(table, code, message=message)
    for name in settings:
        validate_choice("option", name, ["type"])
    anova_types = [*settings.values(), *filter(str.isdigit, names)]
    reject_unused_arguments("anova", anova_types[1:])
    options = {"type": parse_value(anova_types[0])} if anova_types else {}
    return call_result_method(state, next(iter(model_names), None), "anova", **options)


def handle_test(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Test the hypothesis or the term in `text` on the current model."""
    # A hypothesis also has `=`, so the options start at the method.
    text, *option_text = re.split(r",?\s+(?=method\s*=\s*['\"]?w[ai]ld\b)", text, maxsplit=1)
    unused_arguments, raw_options = split_arguments("".join(option_text))
    reject_unused_arguments("test", unused_arguments)
    options = parse_options("test", raw_options, ("method", "draws", "seed"))
    if not text:
        raise SettingError("test needs a hypothesis or a term, as in: test TV = Radio")
    code = f"{format_call('fit.test', text, **options)}.to_frame().T"
    test = get_result_member(state.get_model(), "test")(text, **options)
    return show_table(test.to_frame().T, code)


def handle_pretrends(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Test the periods before treatment in the event study of the model in `text`."""
    model_name, options = parse_model_and_options(state, "pretrends", text, ("term", "before"))
    return call_result_method(state, model_name, "test_pretrends", **options)


def parse_predictor_values(state: SessionState, name: str, text: str) -> list[ParsedValue]:
    """Parse `text` as a list of values of the current model's predictor `name`.

    A single level of a factor stays a string, so that "007" does not become 7.
    """
    is_factor = state.get_model().predictors.get(name) == "factor"
    value = strip_quotes(text) if is_factor and "," not in text else parse_value(text)
    return value if isinstance(value, list) else [value]


def handle_marginal_effects(
    method: str, valid_options: Sequence[str], state: SessionState, text: str, output: OutputConfig
) -> CommandOutcome:
    """Show the result of `method`, which is "slopes", "means" or "pairs", for the current model.

    A `name=value` argument that is not an option of `method` is passed in `at`, which fixes a
    predictor at the given values. A predictor's name takes precedence over an option's.
    """
    names, settings = split_arguments(text)
    if "at" in settings and "at" not in state.get_model().predictors:  # as in Python: at={"z": 1}
        predictor_values = parse_mapping(settings.pop("at"))
        settings |= {name: format_value(value) for name, value in predictor_values.items()}
    # "at" is an optional keyword, as in `slopes x at z=1`, unless it is the first argument.
    names = [name for index, name in enumerate(names) if name != "at" or not index]
    if len(names) > 1 if method == "slopes" else not names:
        raise SettingError(f"{method} needs one variable, as in: {method} X [by=G] [OTHER=1,2]")
    option_names = [
        name
        for name in valid_options
        if name in settings and name not in state.get_model().predictors
    ]
    options = {name: parse_value(settings.pop(name)) for name in option_names}
    if settings:
        options["at"] = {
            name: parse_predictor_values(state, name, raw_value)
            for name, raw_value in settings.items()
        }
    return call_result_method(
        state, None, method, *([names] if len(names) > 1 else names), **options
    )
