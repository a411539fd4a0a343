"""The command-line options that `formulareg fit` and `formulareg predict` share."""

from collections.abc import Callable

import click

from formulareg.cli.arguments import Keywords, format_flag, parse_read_options

READ_OPTION_HELP = {
    "delimiter": "The field delimiter: a character, or tab.",
    "decimal": "The decimal mark: . or ,",
    "encoding": "The text encoding.",
    "skip": "The number of rows to skip above the table.",
    "header": "Whether the first row has the column names: true or false.",
    "names": "The column names, as x,y.",
    "rows": "The number of rows to read.",
    "dayfirst": "Whether 01/02/2024 is February 1: true or false.",
    "sheet": "The name of an Excel sheet.",
    "missing_cells": "Additional missing-value codes, as -99,unknown.",
    "text": "Columns to read as text, without type inference.",
}

add_scale_option = click.option(
    "--scale",
    type=click.Choice(["original", "link"]),
    help="original back-transforms a log or square-root response; link gives the linear predictor.",
)


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` with an option for each of `READ_OPTION_HELP`."""
    for name, help_text in reversed(READ_OPTION_HELP.items()):
        command = click.option(format_flag(name), help=help_text)(command)
    return command


def pop_read_options(options: Keywords) -> Keywords:
    """Remove the read options from `options`, and return them parsed as keywords of `fr.scan`."""
    # The flag of the read option `missing` is --missing-cells, because `fit` has a --missing.
    return parse_read_options(
        {
            name.removesuffix("_cells"): text
            for name in READ_OPTION_HELP
            if (text := options.pop(name)) is not None
        }
    )
