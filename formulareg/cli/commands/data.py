"""REPL commands that load, filter, split, transform and summarize the data."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import formulareg as fr
from formulareg.cli.arguments import (
    Keywords,
    parse_columns,
    parse_options,
    parse_read_options,
    parse_value,
    reject_unused_arguments,
)
from formulareg.cli.codegen import (
    DATA_VARIABLE,
    FULL_DATA_VARIABLE,
    TEST_VARIABLE,
    PythonCode,
    format_call,
    resolve_data_location,
    show_table,
)
from formulareg.cli.line_parser import split_arguments, split_items
from formulareg.cli.state import (
    CommandOutcome,
    HoldoutSplit,
    OutputConfig,
    SessionState,
    StateChanges,
)
from formulareg.errors import SettingError
from formulareg.messages import format_count, format_list

if TYPE_CHECKING:
    from formulareg.data.columns import Batch
    from formulareg.data.sources.base import Source
    from formulareg.type_aliases import DataLike

_MAX_READ_NOTES = 5


def handle_use(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Load a dataset, discarding the split, the defined columns and the column-valued options."""
    names, raw_options = split_arguments(text)
    if (location := " ".join(names)) in ("", "-"):
        raise SettingError("use needs data: use FILE, use marketing, or use package::name")
    options = parse_read_options(raw_options)
    source = fr.scan(location, **options)
    code = format_call(
        "fr.read" if source.is_in_memory else "fr.scan", resolve_data_location(location), **options
    )
    size_text = (
        format_count(_count_rows(source), "row") if source.is_in_memory else "streamed from disk"
    )
    notes = source.get_read_notes(source.names)
    lines = [
        f"{location}: {size_text}. Columns: {format_list(source.names, limit=30)}.",
        *notes[:_MAX_READ_NOTES],
    ]
    if omitted_notes := notes[_MAX_READ_NOTES:]:
        lines.append(
            f"{format_count(len(omitted_notes), 'more note')} omitted. "
            "A summary shows the notes on its model's columns."
        )
    retained_options = {name: value for name, value in state.options.items() if name == "missing"}
    changes = StateChanges(
        data=source, location=location, options=retained_options, definitions={}, split=None
    )
    return CommandOutcome(code=(f"data = {code}",), changes=changes, message="\n".join(lines))


def _count_rows(source: Source) -> int:
    def count_partition_rows(partition_index: int, batches: Iterator[Batch]) -> int:
        return sum(map(len, batches))

    return int(source.reduce([], count_partition_rows))


def get_lag_options(state: SessionState) -> Keywords:
    """Return the session's `time` and `panel` options, which lags in an expression require."""
    return {name: value for name, value in state.options.items() if name in ("time", "panel")}


def handle_split(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Hold out a test set, replacing any previous split. `split none` restores all rows.

    If the `time` option is set, the latest rows are held out.
    """
    names, raw_options = split_arguments(text)
    reject_unused_arguments("split", names[1:])
    full_data = state.split.full_data if state.split else state.require_data()
    if names == ["none"]:
        reject_unused_arguments("split", raw_options)
        code = (f"data = {FULL_DATA_VARIABLE}",) if state.split else ()
        return CommandOutcome(
            code=code, changes={"data": full_data, "split": None}, message="No rows are held out."
        )
    options = parse_options("split", raw_options, ["test", "seed"])
    if names:
        reject_unused_arguments("split", options.keys() & {"test"})
        options["test"] = parse_value(names[0])
    if "time" in state.options:
        options["time"] = state.options["time"]
    outcome = _split_data(full_data, options)
    return (
        outcome
        if state.split
        else replace(outcome, code=(f"{FULL_DATA_VARIABLE} = data", *outcome.code))
    )


def _split_data(full_data: Source, options: Keywords) -> CommandOutcome:
    train, test = fr.split(full_data, **options)
    message = (
        f"Later fits use {format_count(len(train), 'row')}. "
        f"The {'latest' if 'time' in options else 'other'} {len(test):,} are held out. "
        "After a fit, type: score test"
    )
    changes = StateChanges(
        data=fr.subset(train, None), split=HoldoutSplit(full_data, test, options)
    )
    code = f"data, test = {format_call('fr.split', FULL_DATA_VARIABLE, **options)}"
    return CommandOutcome(code=(code,), changes=changes, message=message)


def resolve_new_data(
    state: SessionState, paths: list[str], settings: dict[str, str]
) -> tuple[DataLike, PythonCode]:
    """Return the data that a command's arguments refer to, and its Python expression.

    `paths` is joined with spaces into one location. It selects the test set if it is "test" and a
    split is active, the current data if it is empty, and otherwise a file, for which `settings`
    holds the read options. Raises `SettingError` for `settings` without a file, and for "test"
    if there is neither a split nor such a file.
    """
    location = " ".join(paths)
    if location == "test" and not state.split and not Path(location).exists():
        raise SettingError("There is no test set. Before the fit, type: split 0.2")
    is_test = location == "test" and state.split is not None
    if paths and not is_test:
        read_options = parse_read_options(settings)
        source = fr.scan(location, **read_options)
        code = format_call("fr.scan", resolve_data_location(location), **read_options)
        return source, PythonCode(code)
    if settings:
        raise SettingError(f"Unknown option {next(iter(settings))!r}. Read options require a file.")
    return (
        (state.split.test_data, TEST_VARIABLE)
        if state.split and is_test
        else (state.require_data(), DATA_VARIABLE)
    )


def format_leakage_warning(state: SessionState, model_name: str | None = None) -> str:
    """Return a warning if the model was fitted on rows that are now in the test set, or else "".

    The check compares row labels, and is skipped unless the model's training data is in memory.
    """
    model = state.get_model(model_name)
    if state.split is None or not model.has_rows or not model.data.is_in_memory:
        return ""
    row_labels = model.data.frame().index
    # Row labels need not be unique, so the training set can share labels with the test set.
    is_training_split = row_labels.equals(state.require_data().frame().index)
    if is_training_split or not row_labels.isin(state.split.test_data.index).any():
        return ""
    return (
        f"Warning: {model_name or state.current_name} was fitted before this split, "
        "so its training data includes the test set. Type its formula again."
    )


def handle_filter(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Keep the rows that satisfy the condition `text`, or remove all filters if it is empty."""
    if state.split:
        raise SettingError(
            "filter must precede split. To restore the held-out rows, type: split none"
        )
    options = get_lag_options(state) if text else {}
    source = fr.subset(state.require_data(), text or None, **options)
    message = " ".join(source.describe_row_filters()) or "No filter is active."
    if source.is_in_memory:
        if not (row_count := _count_rows(source)):
            raise SettingError(f"No rows satisfy the condition. {message}")
        message = f"{format_count(row_count, 'row')}. {message}"
    code = f"data = {format_call('fr.subset', DATA_VARIABLE, text or None, **options)}"
    return CommandOutcome(code=(code,), changes={"data": source}, message=message)


def define_column(state: SessionState, name: str, text: str) -> CommandOutcome:
    """Add or replace the column `name`, computed from the expression `text`.

    If a split is active, the column is computed on the full data, which is then split again with
    the same options.
    """
    if not text:
        raise SettingError(
            f"An assignment needs an expression or a formula: {name} = log(x), or {name} = y ~ x"
        )
    if text in state.models and text not in state.require_data().names:
        raise SettingError(f"To store the current model under another name, type: {name} = . ~ .")
    input_data, variable = (
        (state.split.full_data, FULL_DATA_VARIABLE)
        if state.split
        else (state.require_data(), DATA_VARIABLE)
    )
    source = fr.transform(input_data, {name: text}, **get_lag_options(state))
    transform_code = format_call("fr.transform", variable, {name: text}, **get_lag_options(state))
    code = [f"{variable} = {transform_code}"]
    message = (
        f"{'Replaced' if name in state.require_data().names else 'Defined'} the column {name}."
    )
    if (
        source.is_in_memory
        and (missing_mask := source.load_batch([name]).columns[name].missing_mask) is not None
    ):
        message += f" It is missing in {format_count(int(missing_mask.sum()), 'row')}."
    changes = StateChanges(data=source, definitions=state.definitions | {name: text})
    if state.split:
        split_outcome = _split_data(source, state.split.options)
        code += split_outcome.code
        changes |= split_outcome.changes
        message += " It was computed from all rows, including the test set."
    return CommandOutcome(code=tuple(code), changes=changes, message=message)


def _parse_column_names(command: str, text: str, valid_options: Collection[str] = ()) -> list[str]:
    """Split `text` into column names at spaces, and also at commas if it has no backticks."""
    names, settings = split_arguments(text)
    reject_unused_arguments(command, [name for name in settings if name not in valid_options])
    return [item for name in names for item in split_items(name)] if "`" not in text else names


def handle_describe(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show summary statistics of the named columns, or of all columns, in each `by` group."""
    columns = _parse_column_names("describe", text, ["by"]) or None
    data = state.require_data()
    options = {
        name: parse_columns(value, data.names) for name, value in split_arguments(text)[1].items()
    }
    return show_table(
        fr.describe(data, columns, **options),
        format_call("fr.describe", DATA_VARIABLE, columns, **options),
    )


def handle_head(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the first rows of the data, six by default."""
    if not isinstance(row_count := parse_value(text or "6"), int) or row_count < 1:
        raise SettingError(f"head needs a positive integer, not {text!r}.")
    return show_table(
        fr.head(state.require_data(), row_count), format_call("fr.head", DATA_VARIABLE, row_count)
    )


def handle_corr(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the correlation matrix of the data, optionally restricted to the named columns."""
    columns = _parse_column_names("corr", text) or None
    return show_table(
        fr.corr(state.require_data(), columns), format_call("fr.corr", DATA_VARIABLE, columns)
    )


def handle_count(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the frequency table of one column, or the contingency table of two."""
    if not 1 <= len(columns := _parse_column_names("count", text)) <= 2:
        raise SettingError("count needs one column or two, as in: count G H")
    return show_table(
        fr.count(state.require_data(), *columns), format_call("fr.count", DATA_VARIABLE, *columns)
    )
