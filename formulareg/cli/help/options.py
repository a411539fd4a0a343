"""The explanations of command options and plot kinds, and the choices of options and settings."""

from collections.abc import Sequence

lazy from formulareg.estimation.covariance.sandwich import COVARIANCE_ESTIMATORS
lazy from formulareg.families.links import LINKS
lazy from formulareg.families.registry import FAMILIES

OPTION_HELP = {
    "subset": 'A condition on the rows of one fit, as in update subset="TV > 50". See also filter.',
    "interval": "confidence for the mean response, or prediction for a new observation.",
    "random": "Whether predictions include the random effects of known groups.",
    "unseen": "How to predict a new factor level: raise an error, return a missing value, "
    "or average over the levels.",
    "scale": "original back-transforms a log or square-root response. link gives the linear predictor.",
    "adjust": "The adjustment for multiple comparisons. dunnett compares each level with the reference.",
    "exponentiate": "Whether to show exp(coefficient): odds ratios, rate ratios or ratios of means.",
    "digits": "The precision of the estimates in a table.",
    "stars": "Whether to add significance stars, or their thresholds, as in stars=0.1,0.05,0.01.",
    "alpha": "One minus the confidence level, 0.05 by default.",
    "threshold": "The predicted probability above which a row is classified as an event.",
    "draws": "The number of bootstrap resamples.",
    "labels": 'The labels of terms in a table, as in labels=TV:"Television".',
    "terms": "The terms to plot, as in terms=TV,Radio.",
    "standardized": "Whether to plot standardized coefficients.",
    "new": "The data to plot: test, or a file.",
    "type": "The type of sums of squares: 1 (sequential), 2 or 3.",
}

PLOT_HELP = {
    "residuals": "Residuals against fitted values, for nonlinearity and heteroscedasticity.",
    "histogram": "A histogram of the residuals.",
    "qq": "A normal Q-Q plot of the residuals, with a simulated envelope.",
    "scale_location": "The spread of the residuals against fitted values, for heteroscedasticity.",
    "leverage": "Residuals against leverage, for influential observations.",
    "cooks": "Cook's distance of each observation.",
    "added_variable": "Added-variable (partial regression) plots, whose slopes are the coefficients.",
    "partial": "Partial residual (component-plus-residual) plots, for nonlinearity.",
    "boxcox": "The profile log-likelihood of the Box-Cox power.",
    "acf": "The autocorrelation function of the residuals.",
    "fit": "The fitted curve against a predictor, with the others at typical values.",
    "surface": "The fitted surface over two predictors.",
    "slopes": "The marginal effect of a variable against a moderator, as in plot slopes TV Radio.",
    "means": "Estimated marginal means with confidence intervals; with by=, an interaction plot.",
    "random_effects": "The random effects of a mixed model, with intervals (caterpillar plot).",
    "random_effects_qq": "A normal Q-Q plot of each random effect of a mixed model.",
    "event_study": "The coefficients of i(year, treat, ref=2004) by time, with intervals.",
    "rootogram": "The observed frequency of each count, hanging from its expected frequency.",
    "smooths": "The smooth terms of a generalized additive model.",
    "calibrators": "The calibration functions of a lattice model.",
    "coefficients": "The coefficients with confidence intervals. exponentiate=true plots ratios.",
    "importance": "The importance of each term.",
    "vif": "The variance inflation factors.",
    "correlation": "The correlation matrix of the predictors.",
    "path": "The coefficient path of a penalized fit, or the path of a model search.",
    "cv": "The cross-validation error against the tuning parameter.",
    "loss": "The loss function of an iterative or grid search.",
    "observed": "Observed against predicted values.",
    "calibration": "The observed proportion against the predicted probability.",
    "roc": "The ROC curve of a binomial model.",
    "scores": "The cross-validation errors from the last cv command.",
    "forecast": "The series, with the result of the last forecast command.",
}


def list_choices() -> dict[str, Sequence[str]]:
    """Return the valid values of each setting or option that has a fixed set of them."""
    return {
        "cov_type": list(COVARIANCE_ESTIMATORS),
        "family": list(FAMILIES),
        "link": list(LINKS),
        "rule": ("min", "1se"),
        "criterion": ("bic", "aic", "cv"),
        "direction": ("both", "forward", "backward"),
        "kernel": ("gaussian", "tricube", "uniform"),
        "monotone": ("increasing", "decreasing"),
        "missing": ("drop", "impute", "raise"),
        "interval": ("confidence", "prediction"),
        "random": ("true", "false"),
        "unseen": ("raise", "missing", "average"),
        "scale": ("original", "link"),
        "adjust": ("tukey", "dunnett", "holm", "bonferroni", "none"),
    }
