"""Parameter descriptions that are shared by several public docstrings.

A docstring line that consists of `$name` is a placeholder for the numpydoc text of that name
in `_SHARED_ENTRIES`. An entry can contain placeholders itself.
"""

import re
from textwrap import dedent, indent

_PLACEHOLDER_PATTERN = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)

_SHARED_ENTRIES = {
    # Formula, data and rows
    "formula": """
        formula : str or formulaic.Formula
            The model formula, such as "y ~ x * z + C(g)".
    """,
    "data": """
        data : DataFrame, mapping or path
            A pandas, Polars, Arrow or Dask data frame; a mapping of column names to arrays; a
            file, directory or glob pattern; the built-in "marketing" data set; or an R data set
            as "package::name".
    """,
    "read_options": """
        **options
            Reader options. Each overrides the value that is otherwise inferred.

            delimiter, decimal, encoding : str
                The field delimiter, decimal mark and character encoding of a text file.
            dayfirst : bool
                Whether the day precedes the month, so that 01/02/2024 is in February.
            skip, rows : int
                The number of lines to skip above the table, and the number of rows to read.
            header : bool
                Whether the first row contains the column names.
            names : list of str
                The column names.
            sheet : str or int
                The worksheet to read from a workbook.
            missing : list
                Additional values to treat as missing.
            text : list of str
                Columns to read as text, without type inference.
    """,
    "row_options": """
        $sample_options
        $time_and_panel
        by : str or list of str, optional
            Grouping columns. A separate model is fitted to each group, and a fit is then a
            `GroupedResult`.
        $env
    """,
    "sample_options": """
        subset : str, array or Series, optional
            The rows to use: a condition such as "Year >= 2010 & Region != 'West'", or a boolean
            mask.
        weights : str, array or Series, optional
            Observation weights: a column name, an expression such as "1 / TV", an array matched
            by position, or a Series aligned by index label.
        freq_weights : str, array or Series, optional
            Frequency weights: the integer number of observations that each row represents, in
            any of the forms that `weights` accepts.
        missing : {"drop", "raise", "impute"}
            How to handle rows with missing values. "impute" replaces a missing numeric predictor
            with its median and adds an indicator column, and gives a factor a level for missing
            values.
    """,
    "time_and_panel": """
        time : str, optional
            The numeric or date column that orders the rows, for lags, HAC standard errors and
            cross-validation folds. "index" is the row labels, which by default number the rows.
        panel : str or list of str, optional
            The columns that identify panel units, such as firms. Lags are computed within units.
    """,
    "env": """
        env : dict, optional
            Constants and elementwise functions that formulas and expressions can use, by name.
    """,
    # Solver settings
    "hac_and_cluster": """
        maxlags : int, optional
            The maximum lag of HAC or DK standard errors. The default is the Newey-West rule of thumb.
        cluster : str, list of str, array or Series, optional
            The cluster labels for cluster-robust standard errors. A list of columns gives
            multiway clustering.
    """,
    "link": """
        link : str, optional
            The link function. The choices, with the default first, are "logit", "probit", "cloglog"
            or "log" for binomial and quasibinomial; "log", "identity" or "sqrt" for poisson,
            quasipoisson and negative_binomial; "log", "inverse" or "identity" for gamma; "log",
            "identity", "sqrt" or "inverse" for tweedie; and "identity", "log" or "inverse" for
            gaussian.
    """,
    "power": """
        power : float, optional
            The variance power, which the tweedie family requires. It is 1 or more. A value below 2
            allows exact zeros, 2 is the gamma variance, and 3 is the inverse Gaussian.
    """,
    "folds_and_seed": """
        folds : int, "loo", str or array
            The cross-validation folds: their number, "loo" for leave-one-out, or a fold label
            for each row, given as a column name or an array.
        seed : int
            The random seed for assigning rows to folds.
    """,
    "penalty_strength": """
        alpha : float, optional
            The penalty strength. By default it is selected by cross-validation.
        alphas : list of float, optional
            The candidate values of `alpha`. The default is an automatic grid.
    """,
    "penalized_model_options": """
        standardize : bool
            Whether to penalize the coefficients of the standardized columns.
        bounds : dict, optional
            Lower and upper bounds on the coefficients of a term or column, in the units of the
            data, such as {"TV": (0, None)}.
        family : str, optional
            The response distribution of a penalized generalized linear model: "binomial",
            "poisson", "gamma", "gaussian", "quasibinomial", "quasipoisson" or "tweedie". The mean
            deviance then replaces the mean squared error.
        $link
        $power
    """,
    "shrinkage_options": """
        $folds_and_seed
        rule : {"min", "1se"}
            Select the model with the minimum cross-validated error, or the simplest model within
            one standard error of that minimum.
        penalty_weights : dict, optional
            A multiplier of the penalty for each term. {"TV": 0} leaves TV unpenalized.
    """,
    "selection_formula": """
        formula : str or formulaic.Formula
            The full model, with all candidate terms. An interaction is only selected together
            with its lower-order terms.
    """,
    "selection_options": """
        criterion : {"bic", "aic", "cv"}
            The selection criterion. With "cv", the search is repeated in each fold and the model
            size with the minimum held-out error is selected. Only "cv" uses `folds` and `seed`.
        keep : list of str, optional
            Terms to include in every model.
        $folds_and_seed
    """,
    # Inference
    "confidence_alpha": """
        alpha : float
            The significance level: the confidence intervals have coverage `1 - alpha`.
    """,
    "optional_alpha": """
        alpha : float, optional
            The significance level: intervals have coverage `1 - alpha`. The default is 0.05.
    """,
    "exponentiate": """
        exponentiate : bool
            Whether to exponentiate the columns coef, lower and upper, which gives odds ratios or
            rate ratios. The column se stays on the scale of the linear predictor.
    """,
    "anova_type": """
        type : {1, 2, 3}
            Test each term after the preceding terms (type I, sequential), after all terms that
            do not contain it (type II), or after all other terms (type III).
    """,
    "hypothesis": """
        hypothesis : str or list of str
            The null hypotheses, such as "TV = Radio, Newspaper = 0". The name of a term gives its
            type III test. A nonlinear equation is tested by the delta method.
    """,
    "fold": """
        fold : bool
            Whether to collapse a term with very many coefficients into one line.
    """,
    "reference_grid": """
        variable : str or list of str
            A factor, or a numeric variable whose values are given in `at`. A list, or "a:b",
            gives every combination of the levels of several variables.
        by : str or list of str, optional
            Conditioning variables. Results are computed separately at each of their levels.
        at : dict, optional
            The values of variables in the reference grid. They replace the default, which is all
            levels of a factor and the mean of a numeric variable.
    """,
    # Prediction
    "new": """
        new : DataFrame, mapping, path or None
            The rows to predict, or None for the training rows. Lags are computed within these
            rows; use `forecast` to continue the training series.
    """,
    "interval_and_alpha": """
        interval : {"confidence", "prediction"}, optional
            Add a confidence interval for the mean, or a prediction interval for a new
            observation. A method without standard errors supports only "prediction", which is
            computed from its cross-validated residuals.
        $optional_alpha
    """,
    "unseen": """
        unseen : {"raise", "missing", "average"}
            How to handle a factor level that is not in the training data: raise an error, return
            NaN, or average over the training levels.
    """,
    "prediction_scale": """
        scale : {"original", "link"}, optional
            "original" back-transforms a log or square-root response. The point prediction is
            then the mean, by Duan's smearing estimator, or for a robust fit its back-transformed
            location. "link" gives the linear predictor of a generalized linear model.
    """,
    # scikit-learn estimators
    "estimator_formula": """
        formula : str or formulaic.Formula
            The model formula. The response is the `y` that is passed to `fit`, or if there is
            none, the left-hand side of the formula.
    """,
    "estimator_settings": """
        **settings
            The settings of the solver. Each is also an attribute: `estimator.alpha = 100` is
            equivalent to `estimator.set_params(alpha=100)`.
    """,
    # Plots
    "plot_options": """
        kind : str, optional
            The type of plot. The default is an overview with several panels.

            "residuals"
                Residuals against the fitted values, or against the column `x`.
            "observed"
                Observed against predicted values.
            "histogram", "qq", "scale_location"
                The histogram, normal Q-Q plot or scale-location plot of the residuals. The Q-Q
                plot has a simulated 95% pointwise envelope.
            "acf"
                The autocorrelation of the residuals, ordered by `time` within each panel unit,
                or otherwise in row order.
            "fit", "surface"
                The fitted function of `x` for each value of `by`, or of `x` and `y`.
            "coefficients", "importance", "vif", "partial", "loss"
                For a model with coefficients: their estimates, the importance of terms, variance
                inflation factors, partial residuals, or the loss function.
            "means"
                The estimated marginal mean at each level of `x`, with a line for each level of
                `by`. The default variables are those of the first interaction of two factors.
            "slopes"
                The average marginal effect of `x` against the moderator `y` or `by`, with a 95%
                band. The default variables are those of the first interaction.
            "correlation"
                The correlations between the predictors.
            "leverage", "cooks"
                For `ols`, `glm`, `gam` and term selection: residuals against leverage, or Cook's
                distance of each observation.
            "added_variable"
                The added-variable (partial regression) plot of each coefficient, or of those of
                the term `x`. The slope of its line is the coefficient.
            "boxcox"
                For least squares: the profile log-likelihood of the Box-Cox transformation.
            "calibration", "roc"
                For a binomial model: the observed proportion against the predicted probability,
                or the ROC curve. An ordinal or multinomial model has the first, for each level.
            "rootogram"
                For a Poisson or negative binomial model, with or without a zero part: the observed
                frequency of each count, hanging from its expected frequency.
            "path", "cv"
                The coefficients, or the cross-validated error, against the tuning parameter.
            "smooths"
                For `gam`: each smooth term, or those of `x`, with a 95% band and a rug plot.
            "event_study"
                The coefficients of a term such as `i(year, treat, ref=2004)` against time, with 95%
                intervals and a test of pre-trends. `x` names the term if there are several.
            "random_effects", "random_effects_qq"
                For `mixed`: the conditional modes with 95% intervals (a caterpillar plot), or
                their normal Q-Q plot, for each effect of every grouping factor or of `x`.
            "calibrators"
                For `lattice`: the calibration function of each term.
        x, y, by : str, optional
            The variables to plot, for the kinds that take them. Pass at most one of `y` and `by`.
        at : dict, optional
            Values at which to fix the other variables, for "fit", "surface", "means" and
            "slopes".
        scale : {"original", "link"}, optional
            "original" back-transforms a log or square-root response, for "fit", "surface",
            "means", "observed" and "residuals". "link" plots a generalized linear model on the
            scale of its linear predictor.
        terms : str or list of str, optional
            The terms to show, for "coefficients", "added_variable" and "correlation".
        standardized : bool
            Whether "coefficients" shows standardized coefficients.
        exponentiate : bool
            Whether "coefficients" shows odds ratios or rate ratios, on a logarithmic axis.
        bootstrap : int or DataFrame, optional
            Show bootstrap intervals in "coefficients": a number of resamples, or the table that
            `bootstrap` returned.
        new : DataFrame, mapping or path, optional
            Held-out rows, for "observed", "roc" and "calibration". For a factor level that is not
            in the training data, the prediction is averaged over the training levels.
    """,
    "ax": """
        ax : Axes or list of Axes, optional
            The Matplotlib axes to draw on. By default a new figure is created.
    """,
    "text_plot_options": """
        width : int
            The width of the plot, in characters.
        colour : bool
            Whether to use ANSI terminal colors.
    """,
}


def expand_placeholders(docstring: str) -> str:
    """Replace each `$name` line of `docstring` with its shared entry, at the same indentation.

    A placeholder with an unknown name is left unchanged, because the docstrings of third-party
    `Result` subclasses are expanded too.
    """
    return _PLACEHOLDER_PATTERN.sub(_expand_match, docstring)


def _expand_match(match: re.Match[str]) -> str:
    indentation, name = match.groups()
    if name not in _SHARED_ENTRIES:
        return match[0]
    return indent(expand_placeholders(dedent(_SHARED_ENTRIES[name]).strip()), indentation)


def expand_docstring[Documented](obj: Documented) -> Documented:
    """Expand the placeholders in the docstring of a function or class, in place, and return it."""
    if obj.__doc__:  # None under `python -OO`
        obj.__doc__ = expand_placeholders(obj.__doc__)
    return obj
