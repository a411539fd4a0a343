"""The command table that drives dispatch, help and completion."""

from functools import partial

from formulareg.cli.commands import (
    data,
    diagnostics,
    files,
    fitting,
    modeling,
    plotting,
    postestimation,
    prediction,
)
from formulareg.cli.state import Command, CommandOutcome, OutputConfig, SessionState
lazy from formulareg.cli.help.lookup import format_overview, format_topic


def _handle_help(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    if text:
        return CommandOutcome(format_topic(text, COMMANDS, output.width))
    return CommandOutcome(format_overview(_COMMAND_GROUPS, output.width))


def _handle_quit(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    return CommandOutcome(changes={"is_finished": True})


def _build_method_command(method: str, summary: str, options: tuple[str, ...] = ()) -> Command:
    handler = partial(postestimation.handle_result_method, method, options)
    return Command(handler, f"{method} [MODEL]", summary, "models", options)


def _build_marginal_effects_command(method: str, summary: str, *extra_options: str) -> Command:
    options = ("by", "alpha", "scale", *extra_options)
    handler = partial(postestimation.handle_marginal_effects, method, options)
    return Command(handler, f"{method} X [by=G] [OTHER=1,2]", summary, "columns", options)


def _build_evaluation_command(method: str, summary: str, options: tuple[str, ...]) -> Command:
    handler = partial(prediction.handle_evaluation, method, options)
    return Command(handler, f"{method} [test|FILE]", summary, "paths", options)


def _build_option_command(name: str, metavar: str, summary: str) -> Command:
    handler = partial(modeling.handle_fit_option, name)
    return Command(handler, f"{name} {metavar}|none", summary, "formula")


# `help` lists the commands in this order.
_COMMAND_GROUPS = {
    "Data": [
        Command(
            data.handle_use,
            "use DATA [OPTION=VALUE]",
            "read a file, marketing or package::name",
            "paths",
        ),
        Command(
            data.handle_describe,
            "describe [COLUMN ...] [by=G]",
            "each column's type, missing values and range",
            "columns",
            ("by",),
        ),
        Command(data.handle_head, "head [ROWS]", "the first rows"),
        Command(
            data.handle_filter, "filter [CONDITION]", "select rows; alone, restore all", "formula"
        ),
        Command(
            data.handle_split, "split [0.2|none] [seed=0]", "hold out a test set", "", ("seed",)
        ),
        Command(data.handle_count, "count G [H]", "a frequency or contingency table", "columns"),
        Command(data.handle_corr, "corr [COLUMN ...]", "the correlation matrix", "columns"),
        Command(plotting.handle_hist, "hist X [FILE]", "a histogram", "columns"),
        Command(
            plotting.handle_look,
            "look [Y] [X ...] [FILE]",
            "a scatterplot, box plot or scatterplot matrix",
            "columns",
            ("by",),
        ),
    ],
    "Options of later fits": [
        Command(
            modeling.handle_solver,
            "solver [NAME] [SETTING=VALUE]",
            "the estimation method",
            "solvers",
        ),
        _build_option_command("weights", "W", "prior weights: a column or an expression"),
        _build_option_command("freq_weights", "N", "frequency weights"),
        _build_option_command("time", "T", "the time index, for lags, HAC errors and folds"),
        _build_option_command("panel", "UNIT", "the panel unit, such as the firm"),
        _build_option_command("by", "G", "fit a separate model to each group"),
        Command(
            modeling.handle_missing,
            "missing drop|impute|raise",
            "the treatment of missing values",
            "missing",
        ),
    ],
    "Refitting": [
        Command(
            fitting.handle_update,
            "update [FORMULA] [NAME=VALUE]",
            "refit with a new formula, settings or both",
            "formula",
        ),
        Command(fitting.handle_add, "add TERMS", "refit with more terms", "formula"),
        Command(fitting.handle_drop, "drop TERMS", "refit with fewer terms", "formula"),
        Command(
            fitting.handle_step,
            "step [SETTING=VALUE]",
            "stepwise selection",
            "",
            ("criterion", "direction", "keep", "folds", "seed"),
        ),
    ],
    "Inference": [
        Command(
            postestimation.handle_summary,
            "summary [MODEL]",
            "coefficients and fit statistics",
            "models",
            postestimation.SUMMARY_OPTIONS,
        ),
        Command(
            postestimation.handle_coef,
            "coef [MODEL]",
            "the coefficient table, or odds ratios",
            "models",
            postestimation.COEFFICIENT_OPTIONS,
        ),
        Command(
            postestimation.handle_confint,
            "confint [MODEL] [method=]",
            "confidence intervals",
            "models",
            postestimation.CONFINT_OPTIONS,
        ),
        Command(
            partial(postestimation.handle_result_attribute, "thresholds"),
            "thresholds [MODEL]",
            "an ordinal model's cut points",
            "models",
        ),
        Command(
            postestimation.handle_first_stage,
            "first_stage [X] [MODEL]",
            "a first stage of instrumental variables",
            "columns",
        ),
        Command(
            partial(postestimation.handle_result_attribute, "iv_tests"),
            "iv_tests [MODEL]",
            "tests of the instruments",
            "models",
        ),
        Command(
            partial(postestimation.handle_result_attribute, "smooths"),
            "smooths [MODEL]",
            "each smooth's degrees of freedom and test",
            "models",
        ),
        Command(
            postestimation.handle_random_effects,
            "random_effects [G] [MODEL]",
            "a mixed model's effect for each level",
            "columns",
        ),
        Command(
            partial(postestimation.handle_result_attribute, "variance_components"),
            "variance_components [MODEL]",
            "a mixed model's standard deviations",
            "models",
        ),
        Command(
            postestimation.handle_anova,
            "anova [type=2 | MODEL MODEL]",
            "tests of terms, or of nested models",
            "models",
            ("type",),
        ),
        Command(
            postestimation.handle_test,
            "test HYPOTHESIS|TERM",
            "a Wald test, such as: test TV = Radio",
            "columns",
        ),
        Command(
            postestimation.handle_pretrends,
            "pretrends [MODEL] [before=]",
            "an event study's test of pre-trends",
            "models",
        ),
        _build_method_command(
            "bootstrap", "bootstrap confidence intervals", ("draws", "seed", "alpha")
        ),
        _build_marginal_effects_command("slopes", "average marginal effects"),
        _build_marginal_effects_command("means", "estimated marginal means"),
        _build_marginal_effects_command("pairs", "pairwise comparisons of the means", "adjust"),
        _build_method_command("importance", "the importance of each term"),
        _build_method_command("shapley", "the Shapley decomposition of R-squared", ("seed",)),
    ],
    "Diagnostics and plots": [
        Command(
            diagnostics.handle_diagnose,
            "diagnose [MODEL]",
            "check the assumptions, and suggest remedies",
            "models",
        ),
        Command(
            diagnostics.handle_residuals,
            "residuals [MODEL]",
            "fitted values and residuals",
            "models",
        ),
        _build_method_command("vif", "variance inflation factors"),
        Command(
            diagnostics.handle_outliers, "outliers [MODEL]", "the Bonferroni outlier test", "models"
        ),
        Command(
            diagnostics.handle_influence,
            "influence [MODEL]",
            "leverage and Cook's distance",
            "models",
        ),
        Command(
            diagnostics.handle_dfbetas,
            "dfbetas [MODEL]",
            "each row's influence on each coefficient",
            "models",
        ),
        Command(
            diagnostics.handle_boxcox,
            "boxcox [MODEL]",
            "the Box-Cox transformation of the response",
            "models",
        ),
        Command(
            plotting.handle_plot,
            "plot [KIND] [VARIABLE] [FILE]",
            "plot the model; help plot lists the kinds",
            "plots",
            plotting.PLOT_OPTIONS[2:],
        ),
    ],
    "Prediction": [
        Command(
            prediction.handle_predict,
            "predict [COLUMN=VALUE ...|FILE]",
            "predicted values and intervals",
            "columns",
            prediction.PREDICT_OPTIONS,
        ),
        _build_evaluation_command("score", "measures of prediction error", ("unseen", "scale")),
        _build_evaluation_command("confusion", "the confusion matrix", ("unseen", "threshold")),
        Command(
            prediction.handle_forecast,
            "forecast STEPS|test|FILE",
            "forecast a time series",
            "paths",
            prediction.FORECAST_OPTIONS,
        ),
        Command(
            modeling.handle_cv,
            "cv [MODEL ...|FORMULA; ...]",
            "cross-validation",
            "models",
            modeling.CV_OPTIONS,
        ),
    ],
    "Session": [
        Command(modeling.handle_models, "models", "list the stored models"),
        Command(
            modeling.handle_compare,
            "compare [MODEL ...]",
            "a regression table of several models",
            "models",
            modeling.COMPARE_OPTIONS,
        ),
        Command(files.handle_save, "save [MODEL] FILE", "write a model as JSON", "paths"),
        Command(files.handle_load, "load FILE", "open a saved model", "paths"),
        Command(
            files.handle_report,
            "report [MODEL] FILE",
            "write an HTML report",
            "paths",
            files.REPORT_OPTIONS,
        ),
        Command(
            files.handle_export, "export FILE", "write the session as a Python script", "paths"
        ),
        Command(modeling.handle_undo, "undo", "revert the last change"),
        Command(
            _handle_help, "help [TOPIC]", "explain a command, setting or statistical term", "topics"
        ),
        Command(_handle_quit, "quit", "end the session, as Ctrl-D does"),
        Command(_handle_quit, "exit", "the same as quit"),
    ],
}
COMMANDS = {
    command.usage.split()[0]: command
    for commands in _COMMAND_GROUPS.values()
    for command in commands
}
