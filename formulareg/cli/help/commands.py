"""The explanation and example of each REPL command."""

from formulareg.cli.help.entries import (
    ADDITIVE_MODEL,
    DATA,
    FACTOR_MODEL,
    INSTRUMENTED_MODEL,
    INTERACTION_MODEL,
    LINEAR_MODEL,
    LOGISTIC_MODEL,
    MIXED_MODEL,
    ORDINAL_MODEL,
    TIME_SERIES_MODEL,
    HelpEntry,
)

COMMAND_HELP = {
    "use": HelpEntry(
        "Reads a file, a glob, the built-in marketing data, or an R data set as package::name. "
        "Read options follow the file, as in use sales.xlsx sheet=2024. Models are kept.",
        DATA,
    ),
    "describe": HelpEntry(
        "Shows each column's type, number of missing values, and summary statistics or levels. "
        "by= summarizes each group separately.",
        (*DATA, "describe", "describe Sales TV by=Ethnicity"),
    ),
    "head": HelpEntry("Shows the first rows, six by default.", (*DATA, "head 3")),
    "filter": HelpEntry(
        "Keeps the rows that satisfy a condition, for later fits. Filters accumulate, and filter "
        "alone removes them all. In a condition, index is the row label that outliers shows.",
        (*DATA, 'filter TV > 50 & Ethnicity != "Asian"', "filter index not in [3, 7]", "filter"),
    ),
    "split": HelpEntry(
        "Holds out a random proportion of the rows, or the latest rows if time is set. Later "
        "commands call them test. split none restores them.",
        (*DATA, "split 0.2 seed=1", "Sales ~ TV", "score test"),
    ),
    "count": HelpEntry(
        "Shows the frequency table of one column, or the contingency table of two.",
        (*DATA, "count Ethnicity"),
    ),
    "corr": HelpEntry(
        "Shows the Pearson correlations of numeric columns, from pairwise complete rows.",
        (*DATA, "corr Sales TV Radio"),
    ),
    "hist": HelpEntry(
        "Draws the histogram of a column or an expression, in the terminal or to an image file.",
        (*DATA, "hist log(Sales)"),
    ),
    "look": HelpEntry(
        "Plots the data: a histogram of one column, a scatterplot of Y against a numeric X, box "
        "plots of Y for the levels of a factor X, or a scatterplot matrix of three or more "
        "columns, by default all numeric ones. plot does the same when its first argument is a column.",
        (*DATA, "look Sales TV by=Ethnicity", "look Sales Ethnicity", "look Sales TV Radio"),
    ),
    "solver": HelpEntry(
        "Selects the estimation method and its settings for later formulas. Alone, it lists the "
        "settings and the solvers. To refit the current model instead, type solver=NAME. After "
        "solver none, as at the start, each formula selects ols, gam or mixed.",
        (*DATA, "solver lasso rule=1se", "Sales ~ .", "solver=ridge"),
    ),
    "weights": HelpEntry(
        "Sets the prior weights of later fits: a column or an expression that is inversely "
        "proportional to the error variance. To refit the current model, type update weights=W.",
        (*DATA, "weights 1 / TV", "Sales ~ TV", "weights none"),
    ),
    "freq_weights": HelpEntry(
        "Sets the frequency weights of later fits: the number of observations that each row "
        "represents.",
        (*DATA, "n = ceiling(Radio / 10)", "freq_weights n", "Sales ~ TV"),
    ),
    "time": HelpEntry(
        "Sets the time index, which orders the rows for lags, HAC standard errors, "
        "cross-validation folds and forecasts. For rows that are already in order, type: time index",
        TIME_SERIES_MODEL,
    ),
    "panel": HelpEntry(
        "Sets the panel unit, so that lags and HAC standard errors stay within each unit.",
        ("use plm::Grunfeld", "time year", "panel firm", "inv ~ lag(value) | firm"),
    ),
    "by": HelpEntry(
        "Makes later formulas fit a separate model to each group. In describe, look, plot, slopes, "
        "means and pairs, by= gives a result for each group.",
        (*DATA, "by Ethnicity", "Sales ~ TV", "by none"),
    ),
    "missing": HelpEntry(
        "Sets how later fits treat missing values. drop omits incomplete rows, impute fills in "
        "missing predictors, and raise makes them an error.",
        ("use datasets::airquality", "missing impute", "Ozone ~ Solar.R + Wind"),
    ),
    "update": HelpEntry(
        "Refits the current model with a new formula, new settings or both, on the same data and "
        "with its other options. A new solver starts from its default settings. Settings of the "
        "solver need no command: cov_type=HC3 is short for update cov_type=HC3. To make a column "
        "that has a setting's name, assign with <-.",
        (
            *LINEAR_MODEL,
            "cov_type=HAC, maxlags=5",
            "update log(Sales) ~ .",
            "update . ~ s(TV) + Radio, solver=gam",
        ),
    ),
    "add": HelpEntry(
        "Refits the current model with more terms, and tests it against the smaller model. "
        "add | G adds fixed effects, and add zero:X adds a term to the zero part of a count model.",
        (*LINEAR_MODEL, "add TV:Radio"),
    ),
    "drop": HelpEntry(
        "Refits the current model without some terms, and tests it against the larger model. "
        "drop | G removes fixed effects, and drop zero:X a term of the zero part of a count model.",
        (*LINEAR_MODEL, "drop Radio"),
    ),
    "step": HelpEntry(
        "Runs stepwise selection on the terms of the current model, and refits the selected terms.",
        (*DATA, "Sales ~ .", "step criterion=aic"),
    ),
    "summary": HelpEntry(
        "Shows the coefficients, fit statistics and notes. exponentiate gives odds ratios or rate "
        "ratios, digits= sets the precision, and stars adds significance stars.",
        (*LOGISTIC_MODEL, "summary exponentiate digits=3 stars", "summary > model.html"),
    ),
    "coef": HelpEntry(
        "Shows the coefficients with their standard errors, tests and confidence intervals.",
        (*LOGISTIC_MODEL, "coef exponentiate=true"),
    ),
    "confint": HelpEntry(
        "Shows the confidence intervals of the coefficients, at the level 1 - alpha. "
        "method=profile gives profile-likelihood intervals for glm. "
        "method=anderson_rubin is valid with weak instruments.",
        (*LINEAR_MODEL, "confint alpha=0.1"),
    ),
    "thresholds": HelpEntry(
        "Shows the cut points of an ordinal model: link(P(response <= level)) = threshold - "
        "linear predictor. The summary has their standard errors.",
        (*ORDINAL_MODEL, "thresholds"),
    ),
    "first_stage": HelpEntry(
        "Shows the regression of an endogenous regressor on the instruments and the exogenous terms.",
        (*INSTRUMENTED_MODEL, "first_stage educ"),
    ),
    "iv_tests": HelpEntry(
        "Shows the tests of two-stage least squares: each first-stage F test, the Wu-Hausman test of "
        "endogeneity, and Sargan's or Hansen's test of the overidentifying restrictions.",
        (*INSTRUMENTED_MODEL, "iv_tests", "confint method=anderson_rubin"),
    ),
    "smooths": HelpEntry(
        "Shows the effective degrees of freedom and the test of each smooth term of a "
        "generalized additive model.",
        (*ADDITIVE_MODEL, "smooths"),
    ),
    "random_effects": HelpEntry(
        "Shows the conditional modes (BLUPs) of a mixed model for one grouping factor, by default "
        "the first.",
        (*MIXED_MODEL, "random_effects Subject", "plot random_effects"),
    ),
    "variance_components": HelpEntry(
        "Shows the standard deviations and correlations of a mixed model's random effects, with "
        "95% confidence intervals.",
        (*MIXED_MODEL, "variance_components"),
    ),
    "anova": HelpEntry(
        "Shows the analysis of variance or deviance of one model, with type 1, 2 or 3 tests. With "
        "several nested models, it tests each against the previous one on their common rows.",
        (*LINEAR_MODEL, "anova type=2", "Sales ~ TV * Radio", "anova m1 m2"),
    ),
    "test": HelpEntry(
        "Runs a Wald test of a hypothesis about the coefficients, or of a term. Separate joint "
        "hypotheses with commas. A nonlinear hypothesis uses the delta method. With cluster, add "
        "method=wild for the wild cluster bootstrap, and after it any draws=N or seed=N.",
        (*LINEAR_MODEL, "test TV = Radio", "test TV = 0, Radio = 0"),
    ),
    "pretrends": HelpEntry(
        "Tests jointly that the coefficients of a term such as i(year, treat, ref=2004) are zero "
        "before the reference period, or before the period in before=. If the model has several "
        "such terms, term= names one.",
        (
            "use causaldata::organ_donations",
            'Rate ~ i(Quarter_Num, State == "California", ref=3) | State + Quarter_Num',
            "pretrends",
            "plot event_study",
        ),
    ),
    "bootstrap": HelpEntry(
        "Shows bootstrap standard errors and confidence intervals of the coefficients.",
        (*LINEAR_MODEL, "bootstrap draws=200 seed=1"),
    ),
    "slopes": HelpEntry(
        "Shows the average marginal effect of a variable, or of every variable. NAME=VALUE fixes "
        "another predictor at one or more values.",
        (*INTERACTION_MODEL, "slopes", "slopes TV Radio=10,40"),
    ),
    "means": HelpEntry(
        "Shows the estimated marginal mean at each level of a factor. NAME=VALUE fixes another "
        "predictor. scale=original back-transforms a log or square-root response.",
        (*DATA, "log(Sales) ~ TV + Ethnicity", "means Ethnicity TV=100 scale=original"),
    ),
    "pairs": HelpEntry(
        "Compares the estimated marginal means in pairs, with Tukey's adjustment by default. "
        "adjust=dunnett compares each level with the reference. With a log response, "
        "scale=original gives ratios.",
        (*FACTOR_MODEL, "pairs Ethnicity", "pairs Ethnicity adjust=dunnett"),
    ),
    "importance": HelpEntry(
        "Shows the importance of each term: how much the fit worsens without it.",
        (*LINEAR_MODEL, "importance"),
    ),
    "shapley": HelpEntry(
        "Decomposes the R-squared of a least-squares fit into each variable's Shapley value.",
        (*LINEAR_MODEL, "shapley"),
    ),
    "diagnose": HelpEntry(
        "Checks the model's assumptions, such as linearity, constant variance and the absence of "
        "influential observations. Each line of its advice can be typed as it is printed.",
        (*LINEAR_MODEL, "diagnose"),
    ),
    "residuals": HelpEntry(
        "Shows the fitted value and residual of the first 20 rows. > FILE writes every row.",
        (*LINEAR_MODEL, "residuals", "residuals > residuals.csv"),
    ),
    "vif": HelpEntry(
        "Shows the variance inflation factor of each term, a measure of multicollinearity.",
        (*LINEAR_MODEL, "vif"),
    ),
    "outliers": HelpEntry(
        "Tests the studentized residuals, with Bonferroni-adjusted p-values, and shows the 10 most "
        "extreme. > FILE writes every row.",
        (*LINEAR_MODEL, "outliers"),
    ),
    "influence": HelpEntry(
        "Shows the leverage, studentized residual and Cook's distance of the 10 observations with "
        "the largest Cook's distance. > FILE writes every row, in the order of the data.",
        (*LINEAR_MODEL, "influence"),
    ),
    "dfbetas": HelpEntry(
        "Shows the change in each coefficient, in standard errors, from deleting an observation, "
        "for the 10 with the largest change. > FILE writes every row, in the order of the data.",
        (*LINEAR_MODEL, "dfbetas"),
    ),
    "boxcox": HelpEntry(
        "Estimates the Box-Cox power lambda of a positive response, with a confidence interval. "
        "A lambda of 0 is the logarithm, 0.5 the square root, and 1 no transformation.",
        (*LINEAR_MODEL, "boxcox", "plot boxcox"),
    ),
    "plot": HelpEntry(
        "Plots a model in the terminal, or to an image file. Alone, it draws an overview. "
        "NAME=VALUE fixes a predictor, and a model's name selects that model. plot Y X plots the "
        "data, as look does.",
        (*LINEAR_MODEL, "plot qq", "plot fit TV Radio=20", "plot added_variable partial.png"),
    ),
    "predict": HelpEntry(
        "Predicts for the given values, a file, the test set, or by default the current data. "
        "A categorical response has a probability for each level. "
        "Redirected to a csv, tsv or parquet file, it writes the input columns too.",
        (*LINEAR_MODEL, "predict TV=100,200 Radio=20 interval=prediction", "predict > fitted.csv"),
    ),
    "score": HelpEntry(
        "Shows measures of prediction error on the current data, the test set or a file.",
        (*DATA, "split 0.2", "Sales ~ TV + Radio", "score test"),
    ),
    "confusion": HelpEntry(
        "Shows the confusion matrix. A binomial model classifies a row as an event if its "
        "predicted probability exceeds the threshold, 0.5 by default. An ordinal or multinomial "
        "model predicts the most probable level.",
        (*LOGISTIC_MODEL, "confusion threshold=0.3"),
    ),
    "forecast": HelpEntry(
        "Forecasts a number of periods, or the rows of the test set or a file. It requires time.",
        (*TIME_SERIES_MODEL, "forecast 5 interval=prediction", "plot forecast"),
    ),
    "cv": HelpEntry(
        "Estimates prediction error by cross-validation: of the current model, of named models, "
        "or of formulas separated by semicolons. plot scores draws the result.",
        (*DATA, "cv Sales ~ TV; Sales ~ TV * Radio folds=5", "plot scores"),
    ),
    "models": HelpEntry(
        "Lists the stored models, with * on the current one. Type a name to make it current.",
        (*DATA, "small = Sales ~ TV", "large = Sales ~ TV + Radio", "models", "small"),
    ),
    "compare": HelpEntry(
        "Shows a regression table with a column for each model, by default all of them. keep= and "
        "drop= select terms, and labels= renames them.",
        (
            *LINEAR_MODEL,
            "add TV:Radio",
            'compare stars digits=3 labels=TV:"Television"',
            "compare m1 m2 > table.tex",
        ),
    ),
    "save": HelpEntry(
        "Writes a model as JSON, without its data, for load or formulareg predict.",
        (*LINEAR_MODEL, "save model.json"),
    ),
    "load": HelpEntry(
        "Opens a saved model and makes it current. For data, type use.",
        (*LINEAR_MODEL, "save sales.json", "load sales.json"),
    ),
    "report": HelpEntry(
        "Writes an HTML report with the summary, marginal effects, diagnostics and plots.",
        (*LOGISTIC_MODEL, "report report.html exponentiate=true"),
    ),
    "export": HelpEntry(
        "Writes the session as a Python script, without the lines that failed or were undone.",
        (*LINEAR_MODEL, "export analysis.py"),
    ),
    "undo": HelpEntry(
        "Reverts the last change to the data, options or models. It deletes no files.",
        (*LINEAR_MODEL, "cov_type=HC3", "undo"),
    ),
    "help": HelpEntry(
        "Explains a command, formula function, solver, setting, plot kind or statistical term.",
        ("help slopes", "help HC3", "help odds ratio"),
    ),
    "quit": HelpEntry("Ends the session, as exit and Ctrl-D do.", ("quit",)),
    "exit": HelpEntry("Ends the session, as quit and Ctrl-D do.", ("exit",)),
}
