"""The `formulareg` command and its subcommands: `repl`, `run`, `fit` and `predict`."""

import io
import os
import sys
from pathlib import Path

import click

import formulareg as fr
from formulareg.advice import use_advice_syntax
from formulareg.cli.advice_syntax import CommandLineSyntax
from formulareg.cli.arguments import (
    ParsedValue,
    check_output_not_input,
)
from formulareg.cli.fit_command import fit
from formulareg.cli.output import run_line, run_lines
from formulareg.cli.shared_options import add_read_options, add_scale_option, pop_read_options
from formulareg.cli.startup import (
    register_lazy_numpy_modules,
    set_blas_thread_timeout,
    tune_garbage_collector,
)
from formulareg.cli.terminal import print_message, register_warning_handler
from formulareg.errors import DataError, FormulaRegError
lazy from formulareg.cli.repl import run_repl
lazy from formulareg.cli.session import Session
lazy from formulareg.data.readers.text import detect_encoding


@click.group(
    invoke_without_command=True,
    context_settings={
        "help_option_names": ["--help", "-h"],
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
@click.version_option(fr.__version__, prog_name="formulareg")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Regression from R-style formulas. With no command, opens the REPL.

    DATA is a file, a glob, - for standard input, marketing, or package::name.
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(repl)


@cli.command()
@click.argument("data", required=False)
def repl(data: str | None) -> None:
    """Open the REPL, or run commands from standard input."""
    initial_command = data and f"use {'`' + data + '`' if set(data) & set(' =#,') else data}"
    if sys.stdin.isatty():
        return run_repl(initial_command)
    register_lazy_numpy_modules()
    session = Session()
    run_line(session, initial_command or "")
    return run_lines(
        session, io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace"), "the input"
    )


@cli.command()
@click.argument("script")
def run(script: str) -> None:
    """Run REPL commands from a file."""
    register_lazy_numpy_modules()
    try:
        content = sys.stdin.buffer.read() if script == "-" else Path(script).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {script!r}: {error.strerror}.") from error
    run_lines(
        Session(),
        content.decode(detect_encoding(content, script)).lstrip("\ufeff").splitlines(),
        script,
    )


cli.add_command(fit)


@cli.command()
@click.argument("model")
@click.argument("data")
@click.option("--interval", type=click.Choice(["confidence", "prediction"]))
@click.option("--alpha", type=float, help="One minus the confidence level; 0.05 by default.")
@click.option(
    "--unseen",
    type=click.Choice(["raise", "missing", "average"]),
    default="raise",
    help="How to treat a factor level that the training data lacks.",
)
@add_scale_option
@click.option(
    "--subset", metavar="CONDITION", help="Predict only the rows that satisfy a condition."
)
@click.option(
    "--random/--no-random",
    default=True,
    help="For a mixed model, whether to use the random effects of known groups.",
)
@click.option("--beside", is_flag=True, help="Write the columns of DATA before the predictions.")
@click.option(
    "-o", "--output", metavar="FILE", help="Write a csv, tsv or parquet file, not standard output."
)
@add_read_options
def predict(
    model: str, data: str, output: str | None, subset: str | None, **options: ParsedValue
) -> None:
    """Predict each row of DATA with a saved MODEL, as CSV with a fit column, or one per level."""
    register_lazy_numpy_modules()
    click.get_current_context().with_resource(use_advice_syntax(CommandLineSyntax()))
    check_output_not_input(output, [model, data])
    new_data = fr.scan(data, **pop_read_options(options))
    if subset is not None:
        new_data = fr.subset(new_data, subset)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # CSV output must not depend on the locale
    for note in fr.load(model).write_predictions(new_data, output, **options):
        print_message(note)


def main() -> None:
    """Configure the process, run the command line, and report errors on standard error.

    The exit status is 1 after an error and 130 after an interrupt. A broken pipe is not an error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII stream usually means that the locale is unset.
        encoding = "utf-8" if sys.stdout.encoding == "ascii" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    register_warning_handler()
    tune_garbage_collector()
    set_blas_thread_timeout()
    try:
        cli.main(prog_name="formulareg", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(1)
    except (FormulaRegError, MemoryError) as error:
        print_message(str(error) or "Out of memory.")
        sys.exit(1)
    except click.Abort, KeyboardInterrupt:
        print_message("Interrupted.")
        sys.exit(130)
    except OSError as error:
        # Failures on named files raise `DataError`, so this one is on a standard stream.
        # Redirect standard output so that the flush at exit does not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print_message(f"Cannot write the output: {error.strerror or error}.")
            sys.exit(1)
