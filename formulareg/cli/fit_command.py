"""The `formulareg fit` subcommand, whose options include the settings of the selected solver."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, override

import click
from click.core import ParameterSource

import formulareg as fr
from formulareg.advice import use_advice_syntax
from formulareg.cli.advice_syntax import CommandLineSyntax, FitInvocation
from formulareg.cli.arguments import (
    ROW_OPTIONS,
    Keywords,
    ParsedValue,
    check_output_not_input,
    format_flag,
    format_settings,
    parse_columns,
    parse_setting_value,
)
from formulareg.cli.output import get_output_config, print_outcome
from formulareg.cli.shared_options import (
    READ_OPTION_HELP,
    add_read_options,
    add_scale_option,
    pop_read_options,
)
from formulareg.cli.startup import register_lazy_numpy_modules
from formulareg.cli.terminal import get_output_width, print_message
from formulareg.errors import DataError, FormulaError, MissingExtraError, SettingError
from formulareg.solvers import BUILT_IN_SOLVERS, get_setting_fields, load_solver_class
lazy from formulareg.cli.session import Session
lazy from formulareg.cli.state import SessionState
lazy from formulareg.data.loading import open_source
lazy from formulareg.reporting.render.figures import render_offscreen, save_figure
lazy from formulareg.results.base import get_fit
lazy from formulareg.solvers.default_solver import choose_solver, resolve_solver

if TYPE_CHECKING:
    from formulareg.data.sources.base import Source

_MACHINE_FORMATS = ("json", "csv")


def _find_solver_name(args: list[str], value_flags: set[str]) -> str | None:
    """Return the solver that `--solver` names, or else the default for the formula in `args`.

    `value_flags` are the options that take a value, which is not the formula. `--help` alone
    selects no solver, to avoid the cost of importing one.
    """
    tokens = [token for arg in args for token in arg.split("=", 1)]
    formulas = [
        arg
        for previous_arg, arg in pairwise(["", *args])
        if "~" in arg and previous_arg not in value_flags and not arg.startswith("--")
    ]
    if "--help" in args and not formulas and {"--solver", "--family"}.isdisjoint(tokens):
        return None
    register_lazy_numpy_modules()
    named_solver = next((name for flag, name in pairwise(tokens) if flag == "--solver"), None)
    # A zero part also selects glm, whose error then asks for the family.
    is_generalized = not {"--family", "--zero-inflation", "--hurdle"}.isdisjoint(tokens)
    setting_names = ["family"] if is_generalized else []
    with suppress(FormulaError):  # the fit reports it
        formula = formulas[0] if formulas else "~ 1"
        return resolve_solver(named_solver, formula) or choose_solver(formula, setting_names)
    return named_solver or choose_solver("~ 1", setting_names)


def _expand_boolean_flags(args: list[str], flags: set[str]) -> Iterator[str]:
    """Yield `args` with each boolean option in `flags` given an explicit value.

    For example, `--robust` becomes `--robust=true`, and `--no-robust` becomes `--robust=false`.
    """
    for arg, next_arg in pairwise([*args, ""]):
        if arg in flags and next_arg.lower() not in ("true", "false"):
            yield f"{arg}=true"
        elif arg.startswith("--no-") and (flag := f"--{arg[5:]}") in flags:
            yield f"{flag}=false"
        else:
            yield arg


class _FitCommand(click.Command):
    """A command that adds an option for each setting of the solver that its arguments select."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        value_flags = {
            flag
            for param in self.params
            if isinstance(param, click.Option) and not param.is_flag
            for flag in param.opts
        }
        solver = _find_solver_name(args, value_flags)
        ctx.default_map = {"solver": solver}
        fields = get_setting_fields(load_solver_class(solver)) if solver else {}
        declared_names = {param.name for param in self.params}
        ctx.meta["settings"] = {
            name: field for name, field in fields.items() if name not in declared_names
        }
        boolean_flags = {
            format_flag(name) for name, field in fields.items() if isinstance(field.default, bool)
        }
        return super().parse_args(ctx, list(_expand_boolean_flags(args, boolean_flags)))

    @override
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        solver_options = [
            click.Option(
                [format_flag(name), name],
                multiple=True,
                metavar="VALUE",
                help=field.metadata.get("help"),
            )
            for name, field in ctx.meta.get("settings", {}).items()
        ]
        return [*super().get_params(ctx), *solver_options]


@click.command(
    cls=_FitCommand,
    epilog="Each solver adds its settings as options, such as --cluster for ols and --alpha for "
    "lasso. To list them: formulareg fit --solver NAME --help",
)
@click.argument("formula")
@click.argument("data")
@click.option(
    "--solver",
    help=f"{', '.join(BUILT_IN_SOLVERS)}, or an installed plug-in. "
    "The default is gam for a formula with a smooth, mixed for one with random effects, and "
    "otherwise ols, or glm with --family.",
)
@click.option("--subset", metavar="CONDITION", help="Select rows, as 'year >= 2010'.")
@click.option("--weights", metavar="COLUMN", help="Prior weights: a column or an expression.")
@click.option("--freq-weights", metavar="COLUMN", help="Frequency weights: each row's count.")
@click.option(
    "--time",
    metavar="COLUMN",
    help="The time column, for lags, HAC errors and folds. index numbers the rows.",
)
@click.option("--panel", metavar="COLUMNS", help="The panel unit, such as the firm.")
@click.option("--by", metavar="COLUMNS", help="Fit a separate model to each group.")
@click.option(
    "--missing",
    type=click.Choice(["drop", "raise", "impute"]),
    default="drop",
    help="How to treat rows with missing values.",
)
@click.option(
    "--exponentiate",
    is_flag=True,
    help="Show odds ratios or rate ratios in the summary and the report.",
)
@click.option("--digits", type=int, help="The precision of the estimates in the summary.")
@click.option("--stars", is_flag=True, help="Add significance stars to the summary.")
@click.option("--diagnose", is_flag=True, help="Print the regression diagnostics, not the summary.")
@click.option(
    "--show",
    metavar="COMMAND",
    multiple=True,
    help="Print the result of a REPL command, not the summary, as vif or 'plot qq'. Repeatable.",
)
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "json", "csv", "html", "latex", "markdown"]),
    default="text",
    help="The format of standard output.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write the table to a docx, xlsx, csv, tsv, tex, html, md, json or txt file.",
)
@click.option("--plot", metavar="FILE", help="Write the residual plots as an image.")
@add_scale_option
@click.option("--save", metavar="FILE", help="Write the model as JSON.")
@click.option(
    "--report", metavar="FILE", help="Write an HTML report with the summary, diagnostics and plots."
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Run on a Dask cluster whose workers can read DATA."
)
@add_read_options
@click.pass_context
def fit(
    ctx: click.Context, /, formula: str, data: str, solver: str, style: str, **options: ParsedValue
) -> None:
    """Fit FORMULA to DATA, and print the summary."""
    ctx.with_resource(use_advice_syntax(CommandLineSyntax()))
    output_paths = [options.pop(name) for name in ("output", "plot", "save", "report")]
    table_path, plot_path, model_path, report_path = output_paths
    commands = [*options.pop("show"), *(["diagnose"] if options.pop("diagnose") else [])]
    if (scale := options.pop("scale")) and not plot_path:
        raise SettingError("In fit, --scale requires --plot. For predictions, pass it to predict.")
    summary_options = {
        name: value
        for name in ("exponentiate", "digits", "stars")
        if (value := options.pop(name)) is not None and value is not False
    }
    report_options = (
        {"exponentiate": True} if report_path and "exponentiate" in summary_options else {}
    )
    for name in summary_options.keys() - report_options.keys() if commands else ():
        raise SettingError(
            f"--{name} formats the summary, which --show and --diagnose replace. "
            f"Use --show 'summary {format_settings({name: summary_options[name]})}'."
        )
    _validate_outputs(data, output_paths, style, commands)
    for name in ctx.meta["settings"]:
        if raw_values := options.pop(name):
            options[name] = parse_setting_value(
                load_solver_class(solver), name, ",".join(raw_values)
            )
    with _open_source(data, pop_read_options(options), options.pop("scheduler")) as source:
        for name in ("panel", "by"):
            options[name] = options[name] and parse_columns(options[name], source.names)
        result = fr.fit(formula, source, solver, **options)
        advice_syntax = CommandLineSyntax(_build_invocation(ctx, result))
        if plot_path:
            with render_offscreen():
                save_figure(result.plot(scale=scale), plot_path)
        if report_path:
            with use_advice_syntax(advice_syntax):
                result.report(report_path, **report_options)
        if model_path:
            result.save(model_path)
        if commands or table_path:
            state = _build_state(source, data, solver, options, result)
            is_named = ctx.get_parameter_source("solver") is ParameterSource.COMMANDLINE
            state = state if is_named or state.settings else replace(state, solver=None)
            _show_commands(
                Session(state, advice_syntax),
                commands or [f"summary {format_settings(summary_options)}"],
                style,
                table_path,
            )
            return
        _print_report(result.summary(fold=style not in _MACHINE_FORMATS, **summary_options), style)
    if style == "csv" and result.notes:  # the CSV output omits the notes
        print_message("\n".join(result.notes))


def _build_invocation(ctx: click.Context, result: fr.Result) -> FitInvocation:
    """Return the arguments in `ctx` that define `result`, without those that select output."""
    arguments = {
        name: ",".join(value) if isinstance(value, tuple) else value
        for name, value in ctx.params.items()
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    option_names = ("solver", *ROW_OPTIONS, *READ_OPTION_HELP, "scheduler")
    return FitInvocation(
        arguments["formula"],
        arguments["data"],
        {name: arguments[name] for name in option_names if name in arguments},
        {name: arguments[name] for name in ctx.meta["settings"] if name in arguments},
        get_fit(result).model_spec.original_terms,
    )


def _build_state(
    source: Source, location: str, solver: str, options: Keywords, result: fr.Result
) -> SessionState:
    """Return the state of a REPL session that has fitted `result` with `solver` and `options`."""
    settings = {name: value for name, value in options.items() if name not in ROW_OPTIONS}
    row_options = {name: options[name] for name in ROW_OPTIONS if options[name] is not None}
    return SessionState(
        source, location, solver, settings, row_options, models={"m1": result}, current_name="m1"
    )


def _validate_outputs(
    data: str, output_paths: Sequence[str | None], style: str, commands: Sequence[str]
) -> None:
    """Raise an error for outputs that cannot be written, before the time is spent on the fit."""
    table_path = output_paths[0]
    if table_path and style != "text":
        raise SettingError("--output takes its format from the file extension. Omit --format.")
    if len(commands) > 1 and (table_path or style in _MACHINE_FORMATS):
        flag = "--output" if table_path else f"--format {style}"
        raise SettingError(f"{flag} writes one table, not {len(commands)}. Pass one --show.")
    for output_path in filter(None, output_paths):
        check_output_not_input(output_path, [data])
        if not Path(output_path).expanduser().parent.is_dir():
            raise DataError(f"Cannot write {output_path!r}: its directory does not exist.")


def _show_commands(session: Session, commands: Sequence[str], style: str, path: str | None) -> None:
    """Execute the REPL `commands`, and print their tables in `style` or write them to `path`."""
    for command in commands:
        if session.find_command(command) == "export":
            raise SettingError("--show cannot export a script. Use formulareg run.")
        outcome = session.execute_line(command, get_output_config(path))
        if style == "text" or not outcome.text:
            print_outcome(outcome)
        elif outcome.table is None:
            raise SettingError(
                f"--format {style} requires a table, which {command!r} does not print."
            )
        else:
            _print_report(outcome.table.report, style)
            print_outcome(replace(outcome, text=""))


def _print_report(report: fr.Report, style: str) -> None:
    width = get_output_width(sys.stdout)
    print(report.as_text(width) if style == "text" else getattr(report, f"as_{style}")())


@contextmanager
def _open_source(data: str, options: Keywords, scheduler: str | None) -> Iterator[Source]:
    """Yield the source for `data`, on the Dask cluster at `scheduler` if one is given."""
    if scheduler is None:
        yield fr.scan(data, **options)
        return
    try:
        from distributed import Client
    except ImportError:
        raise MissingExtraError.from_extra("--scheduler", "dask") from None
    try:
        client = Client(scheduler, timeout=10)
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot connect to a Dask scheduler at {scheduler}: {error}") from error
    with client:
        yield open_source(data, options, use_dask=True)
