"""Outcomes for tables and plots, and generation of the equivalent Python code for `export`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import formulareg as fr
from formulareg.cli.arguments import ParsedValue
from formulareg.cli.state import CommandOutcome, OutputConfig, OutputTable, StateChanges
from formulareg.cli.terminal import wrap_message
from formulareg.errors import SettingError
lazy from formulareg.reporting.render.figures import render_offscreen, save_figure

if TYPE_CHECKING:
    import pandas as pd

    from formulareg.results.drawings import Drawable
    from formulareg.type_aliases import DataLike

IMAGE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps", ".webp", ".tiff")


def format_call(function: str, *args: object, **kwargs: object) -> str:
    """Return the source code of a call to `function`.

    Arguments are formatted with `repr`, so user input is quoted and cannot inject code. Wrap an
    argument in `PythonCode` to insert it verbatim.
    """
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{function}({', '.join(arguments)})"


class PythonCode(str):
    """A Python expression, which `format_call` inserts without quotes."""

    def __repr__(self) -> str:
        return str(self)


# The exported script's variables for the current data, the data before a split, and the test set.
DATA_VARIABLE = PythonCode("data")
FULL_DATA_VARIABLE = PythonCode("full_data")
TEST_VARIABLE = PythonCode("test")


def format_model_lookup(name: str) -> PythonCode:
    """Return the expression for the model `name` in the exported script."""
    return PythonCode(f"models[{name!r}]")


def format_model_code(name: str | None) -> str:
    """Return the script's expression for the model `name`, or the current one if it is empty."""
    return format_model_lookup(name) if name else "fit"


def make_absolute_path(path: str) -> str:
    """Return `path` as an absolute path, with `~` expanded."""
    return str(Path(path).expanduser().absolute())


def resolve_data_location(location: str) -> str:
    """Make `location` absolute if it is an existing path or a glob, and otherwise return it as is.

    This lets the exported script run from any working directory.
    """
    return (
        make_absolute_path(location)
        if Path(location).expanduser().exists() or "*" in location
        else location
    )


def show_table(
    value: fr.Report | pd.DataFrame | pd.Series[float],
    code: str,
    *setup_lines: str,
    changes: StateChanges | None = None,
    message: str = "",
) -> CommandOutcome:
    """Return an outcome that prints `value`, a `Report` or anything that `fr.table` accepts.

    `code` is the Python expression for `value`, and `setup_lines` are the statements that must
    precede it. `changes` and `message` are those of the `CommandOutcome`.
    """
    if not isinstance(value, fr.Report):
        value, code = fr.table(value), f"fr.table({code})"
    table = OutputTable(value, code)
    return CommandOutcome(
        "", (*setup_lines, f"print({code})"), changes or {}, message, table, content=(table,)
    )


def show_first_rows(
    table: pd.DataFrame | pd.Series[float],
    code: str,
    output: OutputConfig,
    max_rows: int = 20,
    description: str = "first 20",
) -> CommandOutcome:
    """Return an outcome that prints the first `max_rows` rows of `table`, whose code is `code`.

    If the output is redirected to a file, all rows are kept. `description` names the
    printed rows in the message.
    """
    if output.file is not None or len(table) <= max_rows:
        return show_table(table, code)
    message = f"The {description} of {len(table):,} rows. To write all of them, add: > FILE.csv"
    return show_table(table.head(max_rows), f"{code}.head({max_rows})", message=message)


def render_content(outcome: CommandOutcome, output: OutputConfig) -> CommandOutcome:
    """Return `outcome` with its content rendered as text that fits the width of `output`.

    The generated code passes the width only where it changes the text.
    """
    texts, code = [], outcome.code
    for item in outcome.content:
        if isinstance(item, str):
            texts.append(wrap_message(item, output.width))
            continue
        texts.append(text := item.report.as_text(output.width))
        if text != str(item.report):
            fitted_code = f"print({item.code}.as_text(width={output.width}))"
            code = tuple(fitted_code if line == f"print({item.code})" else line for line in code)
    return replace(outcome, text="\n".join(texts), code=code) if texts else outcome


def write_table(outcome: CommandOutcome, path: str) -> CommandOutcome:
    """Save the table of `outcome` to `path`, and return an outcome that no longer prints it.

    In the generated code, a `save` call replaces the `print` call. Raises `SettingError` if
    `outcome` has no table.
    """
    if outcome.table is None:
        raise SettingError("This command has no table to write to a file.")
    report, code = outcome.table
    report.save(path)
    save_code = format_call(f"{code}.save", make_absolute_path(path))
    return replace(
        outcome,
        content=tuple(item for item in outcome.content if item is not outcome.table),
        code=tuple(save_code if line == f"print({code})" else line for line in outcome.code),
        message=f"Wrote {path}.\n{outcome.message}".strip(),
    )


def pop_image_path(names: list[str], output: OutputConfig) -> str | None:
    """Return the output path of a plot, or None to draw it in the terminal.

    Without a `> FILE` redirection, the last item of `names` is removed in place and returned if
    it has an image suffix.
    """
    if output.file is None and names and names[-1].lower().endswith(IMAGE_SUFFIXES):
        return names.pop()
    return output.file


def draw_plot(
    plottable: fr.Result | Drawable,
    code: str,
    path: str | None,
    output: OutputConfig,
    *args: ParsedValue,
    new_data: DataLike | None = None,
    **kwargs: ParsedValue,
) -> CommandOutcome:
    """Save a plot to `path`, or render it as text if `path` is None, and return the outcome.

    Parameters
    ----------
    plottable : Result or Drawable
        The object whose `plot` or `plot_text` method is called.
    code : str
        The Python expression for `plottable`.
    path : str or None
        The image file to write.
    output : OutputConfig
        The width and color setting of a text plot.
    *args, **kwargs
        Passed to the plotting method, and written in the generated code.
    new_data : DataFrame or Source, optional
        The data to pass as `new`. `kwargs["new"]` must then be its `PythonCode`.
    """
    options = kwargs if new_data is None else kwargs | {"new": new_data}
    if path is None:
        options = options | {"width": output.width, "colour": output.use_color}
        text = plottable.plot_text(*args, **options)
        plot_code = format_call(f"{code}.plot_text", *args, **kwargs, width=output.width)
        return CommandOutcome(text, (f"print({plot_code})",))
    with render_offscreen():
        save_figure(plottable.plot(*args, **options), path)
    plot_code = format_call(f"{code}.plot", *args, **kwargs)
    save_code = f"{plot_code}.{format_call('savefig', make_absolute_path(path))}"
    return CommandOutcome(code=(save_code,), message=f"Wrote {path}.", has_written_file=True)
