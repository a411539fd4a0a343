"""REPL commands that predict, forecast and evaluate predictions."""

from typing import TYPE_CHECKING

from formulareg.cli.arguments import check_output_not_input, parse_value, reject_unused_arguments
from formulareg.cli.codegen import (
    DATA_VARIABLE,
    TEST_VARIABLE,
    PythonCode,
    format_call,
    make_absolute_path,
    show_first_rows,
    show_table,
)
from formulareg.cli.commands.data import format_leakage_warning, resolve_new_data
from formulareg.cli.commands.postestimation import parse_predictor_values
from formulareg.cli.line_parser import split_arguments
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState
from formulareg.errors import SettingError
from formulareg.messages import format_list, validate_choice

if TYPE_CHECKING:
    from formulareg.type_aliases import DataLike

PREDICT_OPTIONS = ("interval", "alpha", "unseen", "scale", "random")
FORECAST_OPTIONS = ("interval", "alpha", "scale")
_PREDICTION_FILE_SUFFIXES = (".csv", ".tsv", ".parquet")


def handle_predict(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Predict for `COLUMN=VALUE` arguments, a file, the test set, or by default the current data.

    A single value is broadcast to the length of the longest list. A redirection to a CSV, TSV or
    Parquet file writes the predictions together with the input columns.
    """
    paths, settings = split_arguments(text)
    model, columns = state.get_model(), list(state.get_model().predictors)
    option_names = [name for name in PREDICT_OPTIONS if name in settings and name not in columns]
    options = {name: parse_value(settings.pop(name)) for name in option_names}
    if paths and settings.keys() & set(columns):
        raise SettingError(
            f"predict takes either a file or NAME=VALUE for each of {format_list(columns)}."
        )
    if paths or not settings:
        new_data, data_code = resolve_new_data(state, paths, settings)
    else:
        valid_names = [*columns, *(state.data.names if state.data else ()), *PREDICT_OPTIONS]
        for name in settings:
            validate_choice("column or option", name, valid_names)
        values_by_column = {
            name: parse_predictor_values(state, name, raw_value)
            for name, raw_value in settings.items()
        }
        row_count = max(map(len, values_by_column.values()))
        new_data = {
            name: values * row_count if len(values) == 1 else values
            for name, values in values_by_column.items()
        }
        data_code = PythonCode(repr(new_data))
    if output.file is not None and output.file.lower().endswith(_PREDICTION_FILE_SUFFIXES):
        check_output_not_input(output.file, [" ".join(paths)])
        notes = model.write_predictions(new_data, output.file, beside=True, **options)
        write_code = format_call(
            "fit.write_predictions",
            data_code,
            make_absolute_path(output.file),
            beside=True,
            **options,
        )
        message = "\n".join([f"Wrote {output.file}.", *notes])
        return CommandOutcome(code=(write_code,), message=message, has_written_file=True)
    table = model.predict(new_data, **options)
    predict_code = format_call("fit.predict", data_code, **options)
    max_rows = 20
    if table.ndim == 2 and table.columns.nlevels > 1:
        # An interval for each level: one row for each pair of a new row and a level.
        level_count = len(table["fit"].columns)
        max_rows = max(max_rows // level_count, 1) * level_count
        table = table.stack().rename_axis(["", "level"])
        predict_code += ".stack().rename_axis(['', 'level'])"
    return (
        show_first_rows(table, predict_code, output, max_rows, f"first {max_rows}")
        if data_code in (DATA_VARIABLE, TEST_VARIABLE)
        else show_table(table, predict_code)
    )


def handle_evaluation(
    method: str,
    valid_options: tuple[str, ...],
    state: SessionState,
    text: str,
    output: OutputConfig,
) -> CommandOutcome:
    """Evaluate the current model on a file, the test set, or by default the current data.

    `method` is "score" or "confusion". Arguments in `valid_options` are passed to it, and the
    other `name=value` arguments are read options for the file.
    """
    paths, settings = split_arguments(text)
    options = {name: parse_value(settings.pop(name)) for name in valid_options if name in settings}
    new_data, data_code = resolve_new_data(state, paths, settings)
    table = getattr(state.get_model(), method)(new_data, **options)
    message = format_leakage_warning(state) if data_code is TEST_VARIABLE else ""
    if data_code is DATA_VARIABLE and state.split:
        message = f"These are the training rows. For the test set, type: {method} test"
    return show_table(table, format_call(f"fit.{method}", data_code, **options), message=message)


def handle_forecast(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Forecast a number of steps, or the rows of a file or the test set.

    The result is stored for `plot forecast`.
    """
    names, settings = split_arguments(text)
    options = {
        name: parse_value(settings.pop(name)) for name in FORECAST_OPTIONS if name in settings
    }
    if not names:
        raise SettingError("forecast needs a number of periods or a file, as in: forecast 12")
    horizon: int | DataLike
    if len(names) == 1 and names[0].isdecimal():
        reject_unused_arguments("forecast", settings)
        horizon, horizon_code = int(names[0]), PythonCode(int(names[0]))
    else:
        horizon, horizon_code = resolve_new_data(state, names, settings)
    table = state.get_model().forecast(horizon, **options)
    forecast_code = f"forecast = {format_call('fit.forecast', horizon_code, **options)}"
    message = "To plot this, type: plot forecast"
    return show_table(
        table, "forecast", forecast_code, changes={"forecast": table}, message=message
    )
