"""The REPL's session state, and the types that define a command and its outcome."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from formulareg.errors import SettingError
from formulareg.messages import format_suggestion

if TYPE_CHECKING:
    import pandas as pd

    from formulareg import Report, Result
    from formulareg.cli.arguments import Keywords
    from formulareg.data.sources.base import Source
    from formulareg.results.cv_scores import CrossValidationScores
    from formulareg.results.forecasts import Forecast


@dataclass(frozen=True)
class HoldoutSplit:
    """A train/test split, whose training rows are `SessionState.data`.

    Attributes
    ----------
    full_data : Source
        The data before the split.
    test_data : DataFrame
        The held-out rows.
    options : dict
        The keyword arguments of `fr.split`, which reproduce the same split.
    """

    full_data: Source
    test_data: pd.DataFrame
    options: Keywords


@dataclass(frozen=True)
class SessionState:
    """The state of a REPL session.

    It is immutable, so a command that fails or is interrupted leaves it unchanged.

    Attributes
    ----------
    data : Source or None
        The current data, after any filters, column definitions and split.
    location : str
        The path or dataset name that was passed to `use`.
    solver : str or None
        The name of the solver for subsequent fits, or None to choose it from each formula.
    settings : dict
        The settings of that solver.
    options : dict
        The solver-independent options of `fr.fit`, such as `weights` and `time`.
    definitions : dict of str to str
        The expression of each column that was defined in the session.
    models : dict of str to Result
        The fitted and loaded models, by name.
    current_name : str
        The name of the model that commands use by default.
    split : HoldoutSplit or None
        The active train/test split.
    scores : CrossValidationScores or None
        The result of the last cross-validation.
    forecast : Forecast or None
        The last forecast.
    script : tuple of str
        The lines of Python that reproduce the session, which `export` writes.
    is_finished : bool
        Whether `quit` or `exit` has been executed.
    undo_entry : tuple of (str, SessionState) or None
        The last line that changed the state, and the state before it.
    """

    data: Source | None = None
    location: str = ""
    solver: str | None = None
    settings: Keywords = field(default_factory=dict)
    options: Keywords = field(default_factory=dict)
    definitions: dict[str, str] = field(default_factory=dict)
    models: dict[str, Result] = field(default_factory=dict)
    current_name: str = ""
    split: HoldoutSplit | None = None
    scores: CrossValidationScores | None = None
    forecast: Forecast | None = None
    script: tuple[str, ...] = ()
    is_finished: bool = False
    undo_entry: tuple[str, SessionState] | None = None

    def require_data(self) -> Source:
        """Return the current data, or raise `SettingError` if none has been loaded."""
        if self.data is None:
            raise SettingError("No data is loaded. Type: use FILE, or use marketing")
        return self.data

    def get_model(self, name: str | None = None) -> Result:
        """Return the model `name`, or the current model if `name` is None or empty.

        Raises `SettingError` if there is no such model.
        """
        if not self.models:
            raise SettingError("No model has been fitted. Type a formula, such as y ~ x")
        if (name := name or self.current_name) not in self.models:
            raise SettingError(f"Unknown model {name!r}. {format_suggestion(name, self.models)}")
        return self.models[name]


class StateChanges(TypedDict, total=False):
    """New values for any of the fields of `SessionState`."""

    data: Source | None
    location: str
    solver: str | None
    settings: Keywords
    options: Keywords
    definitions: dict[str, str]
    models: dict[str, Result]
    current_name: str
    split: HoldoutSplit | None
    scores: CrossValidationScores | None
    forecast: Forecast | None
    script: tuple[str, ...]
    is_finished: bool
    undo_entry: tuple[str, SessionState] | None


class OutputTable(NamedTuple):
    """A report to show, and the Python expression that produces it."""

    report: Report
    code: str


@dataclass(frozen=True)
class CommandOutcome:
    """The output of a command, its equivalent Python code, and its changes to the state.

    Attributes
    ----------
    text : str
        The result, for standard output.
    code : tuple of str
        The equivalent lines of Python, which are appended to `SessionState.script`.
    changes : StateChanges
        New values for fields of `SessionState`.
    message : str
        A status message, for standard error.
    table : OutputTable or None
        The table that `> FILE` writes.
    content : tuple of OutputTable or str
        The tables and headings that the session renders into `text`, at the width of the output.
    has_written_file : bool
        Whether the handler wrote its own output file, so that `> FILE` needs no further action.
    """

    text: str = ""
    code: tuple[str, ...] = ()
    changes: StateChanges = field(default_factory=StateChanges)
    message: str = ""
    table: OutputTable | None = None
    content: tuple[OutputTable | str, ...] = ()
    has_written_file: bool = False


@dataclass(frozen=True)
class OutputConfig:
    """The destination and format of a command's output.

    Attributes
    ----------
    width : int
        The line width, in characters.
    use_color : bool
        Whether terminal plots use color.
    file : str or None
        The path in a `> FILE` redirection, or None to print the output.
    """

    width: int = 80
    use_color: bool = False
    file: str | None = None


@dataclass(frozen=True)
class Command:
    """An entry in the REPL's command table.

    Attributes
    ----------
    handler : callable
        Computes the outcome from the state, the argument text and the output configuration.
    usage : str
        The syntax that `help` shows. Its first word is the command's name.
    summary : str
        The one-line description that `help` shows.
    completion_kind : str
        What the arguments complete to: "columns", "formula", "missing", "models", "paths",
        "plots", "solvers" or "topics". Empty if positional arguments have no completions.
    options : tuple of str
        The names of its `name=value` options, for completion and `help`.
    """

    handler: Callable[[SessionState, str, OutputConfig], CommandOutcome]
    usage: str
    summary: str
    completion_kind: str = ""
    options: tuple[str, ...] = ()
