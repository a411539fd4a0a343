"""Execution of REPL lines, shared by the interactive prompt, scripts and piped input."""

import re
from dataclasses import replace

from formulareg.advice import AdviceSyntax, use_advice_syntax
from formulareg.cli.advice_syntax import ReplSyntax
from formulareg.cli.arguments import check_output_not_input
from formulareg.cli.codegen import render_content, write_table
from formulareg.cli.commands.data import define_column
from formulareg.cli.commands.fitting import fit_formula, update_model
from formulareg.cli.commands.modeling import select_model
from formulareg.cli.commands.registry import COMMANDS
from formulareg.cli.fit_settings import is_fit_keyword, is_settings_line
from formulareg.cli.line_parser import ParsedLine, parse_line, split_formula
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState, StateChanges
from formulareg.errors import SettingError
from formulareg.messages import find_close_matches, format_suggestion
from formulareg.migration_hints import REPL_COMMAND_HINTS, SOLVER_HINTS
from formulareg.solvers import list_solver_names


def _get_migration_hint(word: str) -> str | None:
    """Return the hint for a command or solver name from R, Stata or pandas, or None."""
    command_hint = REPL_COMMAND_HINTS.get(word.lower().removeprefix("pd."))
    return command_hint or SOLVER_HINTS.get(word.lower())


class Session:
    """A REPL session: the command table, the current `SessionState`, and the syntax of advice."""

    def __init__(
        self, state: SessionState | None = None, advice_syntax: AdviceSyntax | None = None
    ) -> None:
        self.commands = COMMANDS
        self.state = state or SessionState()
        self.advice_syntax = advice_syntax or ReplSyntax()

    def execute_line(self, text: str, output: OutputConfig | None = None) -> CommandOutcome:
        """Execute the line `text`, update `state`, and return the outcome without printing it.

        The file of a `> FILE` redirection is written here. If the line raises an exception,
        `state` is unchanged.
        """
        line, previous_state = self._parse_line(text), self.state
        output = output or OutputConfig()
        output = replace(output, file=line.output_path or output.file)
        check_output_not_input(output.file, [previous_state.location])
        with use_advice_syntax(self.advice_syntax):
            outcome = self._dispatch_line(line, output)
            if output.file is not None and not outcome.has_written_file:
                outcome = write_table(outcome, output.file)
            outcome = render_content(outcome, output)
        history_changes: StateChanges = {"script": previous_state.script + outcome.code}
        if outcome.changes:
            history_changes["undo_entry"] = text.strip(), previous_state
        self.state = replace(previous_state, **history_changes | outcome.changes)
        return outcome

    def _parse_line(self, text: str) -> ParsedLine:
        """Parse `text`. A line of settings is short for `update` with those settings."""
        if (line := parse_line(text)).is_setting_syntax:
            update_line = parse_line(f"update {text}")
            if is_settings_line(self.state, update_line):
                return update_line
        return line

    def _dispatch_line(self, line: ParsedLine, output: OutputConfig) -> CommandOutcome:
        """Execute `line` as a command, a formula, a column definition or a model name."""
        if not line.text and line.target is None:
            return CommandOutcome()
        if line.command_word in self.commands:
            return self.commands[line.command_word].handler(self.state, line.argument_text, output)
        self._reject_call_syntax(line)
        if line.target is not None and re.match(r"update\s+[^\s~*/+-].*[~=]", line.text):
            arguments = split_formula(line.text.removeprefix("update").strip())
            return update_model(self.state, *arguments, line.target)
        if "~" in line.text:
            return fit_formula(self.state, line.text, line.target)
        if line.target is not None:
            return self._define_column(line.target, line)
        if line.text in self.state.models:
            return select_model(self.state, line.text)
        word, hint = line.text.split()[0], "Type help, or a formula such as y ~ x."
        if migration_hint := _get_migration_hint(word):
            hint = migration_hint
        elif find_close_matches(word, self.commands):
            hint = format_suggestion(word, self.commands)
        raise SettingError(f"Unknown command {word!r}. {hint}")

    def _define_column(self, name: str, line: ParsedLine) -> CommandOutcome:
        """Define the column `name`, and say how to refit if `line` could be meant as a setting."""
        outcome = define_column(self.state, name, line.text)
        is_constant = line.is_setting_syntax and re.fullmatch(r"[\w.]+", line.text)
        if not (is_constant and self.state.models and is_fit_keyword(name)):
            return outcome
        hint = f"No model was refitted. For {name} as an option of a fit, type: help {name}"
        return replace(outcome, message=f"{outcome.message}\n{hint}")

    def _reject_call_syntax(self, line: ParsedLine) -> None:
        """Raise `SettingError` with the REPL syntax for an R-style call, such as `summary(m1)`."""
        name, open_paren, argument_text = line.text.partition("(")
        if open_paren and argument_text.endswith(")"):
            if name == "update" and "~" in argument_text:
                raise SettingError("A command takes no parentheses. Type: update FORMULA")
            if name in self.commands and "~" not in argument_text:
                suggested_command = f"{name} {argument_text[:-1].replace(',', '')}".strip()
                raise SettingError(f"A command takes no parentheses. Type: {suggested_command}")
            if name.lower() in SOLVER_HINTS:
                raise SettingError(
                    f"Type the formula alone, as y ~ x. {SOLVER_HINTS[name.lower()]}"
                )
            if name in list_solver_names() and "~" in argument_text:
                setting = " family=binomial" if name == "glm" else ""
                raise SettingError(f"Type: solver {name}{setting}. Then type the formula alone.")
            if "~" not in line.text and (migration_hint := _get_migration_hint(name)):
                raise SettingError(f"Unknown command {name!r}. {migration_hint}")

    def find_command(self, text: str) -> str | None:
        """Return the name of the command that `text` starts with, or None.

        A word that is an assignment target or a formula's response is not a command.
        """
        word = parse_line(text).command_word
        return word if word in self.commands else None
