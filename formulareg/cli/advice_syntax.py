"""The syntax of advice in the REPL and on the command line."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import override

from formulareg.advice import AdviceSyntax
from formulareg.cli.arguments import ROW_OPTIONS, format_flag, format_settings, format_value
lazy from formulareg.cli.commands.registry import COMMANDS
lazy from formulareg.formula.editing import update_formula
lazy from formulareg.formula.terms import Terms

# The members of a result whose command has another name.
_COMMAND_BY_METHOD = {
    "coef_table": "coef",
    "params": "coef",
    "conf_int": "confint",
    "resid": "residuals",
    "cross_validate": "cv",
    "test_outliers": "outliers",
    "test_pretrends": "pretrends",
    "estimate_boxcox": "boxcox",
    "plot_text": "plot",
    "write_predictions": "predict",
}
# The row options that are set by a command. `by=` is also an argument of several commands.
_COMMAND_BY_OPTION = {
    "subset": "filter",
    **{name: name for name in ("weights", "freq_weights", "time", "panel", "missing")},
}


class ReplSyntax(AdviceSyntax):
    """Advice as a line of the REPL, such as `plot qq` or `cov_type=HC3`."""

    @override
    def format_call(
        self, method: str, args: Sequence[object], options: Mapping[str, object]
    ) -> str:
        if (command := _COMMAND_BY_METHOD.get(method, method)) not in COMMANDS:
            return f"{super().format_call(method, args, options)} in Python"
        settings = dict(options)
        if isinstance(predictor_values := settings.get("at"), Mapping):
            del settings["at"]
            settings |= predictor_values
        # The argument of `test` is a hypothesis, which extends to the end of the line.
        format_argument = str if command == "test" else format_value
        items = [
            format_argument(item)
            for argument in args
            for item in (argument if isinstance(argument, list | tuple) else [argument])
        ]
        arguments = (", " if command == "test" else " ").join(items)
        return " ".join(filter(None, [command, arguments, format_settings(settings)]))

    @override
    def format_options(self, options: Mapping[str, object]) -> str:
        match list(options.items()):
            case [(name, str(value))] if name in _COMMAND_BY_OPTION:
                return f"{_COMMAND_BY_OPTION[name]} {value if name == 'subset' else format_value(value)}"
        return format_settings(options)

    @override
    def format_refit(self, formula: str | None, options: Mapping[str, object]) -> str:
        settings = format_settings(options)
        if formula is None and options and options.keys().isdisjoint(ROW_OPTIONS):
            return settings
        return f"update {', '.join(filter(None, [formula, settings]))}".rstrip()


@dataclass(frozen=True)
class FitInvocation:
    """The arguments of `formulareg fit` that define a model.

    Attributes
    ----------
    formula, data : str
        The positional arguments.
    options : mapping
        The solver, the row options and the read options that were given, by parameter name.
    settings : mapping
        The solver settings that were given.
    terms : Terms or None
        The terms of the fitted model, to which a dot in a new formula refers.
    """

    formula: str
    data: str
    options: Mapping[str, object] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)
    terms: Terms | None = None

    def format_command(self, formula: str | None, changes: Mapping[str, object]) -> str:
        """Return the shell command with `changes`, and with `formula` unless it is None.

        As in `Result.update`, another solver starts from its default settings.
        """
        if formula is not None and self.terms is not None:
            formula = update_formula(self.terms, formula)
        settings = {} if "solver" in changes else self.settings
        command = shlex.join(["formulareg", "fit", formula or self.formula, self.data])
        return f"{command} {_format_flags({**self.options, **settings, **changes})}".rstrip()


@dataclass(frozen=True)
class CommandLineSyntax(AdviceSyntax):
    """Advice as shell words.

    With an `invocation`, each piece of advice is a complete command. Without one it is the options
    to add, which suits errors, and notes that a saved model stores.
    """

    invocation: FitInvocation | None = None

    @override
    def format_call(
        self, method: str, args: Sequence[object], options: Mapping[str, object]
    ) -> str:
        if method in ("predict", "write_predictions"):
            return f"formulareg predict MODEL DATA {_format_flags(options)}".rstrip()
        command = ReplSyntax().format_call(method, args, options)
        if _COMMAND_BY_METHOD.get(method, method) not in COMMANDS:
            return command
        return self.format_options(
            {"diagnose": True} if command == "diagnose" else {"show": command}
        )

    @override
    def format_options(self, options: Mapping[str, object]) -> str:
        if self.invocation is None:
            return _format_flags(options)
        return self.invocation.format_command(None, options)

    @override
    def format_refit(self, formula: str | None, options: Mapping[str, object]) -> str:
        if formula is None:
            return self.format_options(options)
        return (self.invocation or FitInvocation(formula, "DATA")).format_command(formula, options)


def _format_flags(options: Mapping[str, object]) -> str:
    """Return `options` as quoted shell words, without those that are None."""
    words = []
    for name, value in options.items():
        if name == "missing" and isinstance(value, list):
            words += ["--missing-cells", format_value(value)]
        elif value is True and name in ("diagnose", "exponentiate", "stars", "beside"):
            words.append(format_flag(name))
        elif name == "random":
            words.append("--random" if value else "--no-random")
        elif value is not None:
            words += [format_flag(name), value if isinstance(value, str) else format_value(value)]
    return shlex.join(words)
