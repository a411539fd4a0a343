"""Hints that map names from R, Stata and other Python packages to their formulareg equivalents."""

from collections.abc import Collection, Iterator, Mapping
from typing import NoReturn, override

from formulareg.advice import format_option_advice
from formulareg.errors import NotAvailableError
from formulareg.messages import format_suggestion

RANDOM_EFFECTS_HINT = (
    "A term such as (1 | g) specifies a mixed model. Remove it, or use the mixed solver."
)
_RANDOM_TERM_HINT = "Write the random effects in the formula, as in y ~ x + (x | g)."
INSTRUMENTS_HINT = (
    "Two-stage least squares is ols with an instrument part: y ~ x | endogenous ~ instrument."
)
SMOOTH_DF_HINT = (
    "The degrees of freedom of a smooth are estimated, and k is an upper bound. To fix them, "
    "write ns(x, df=4)."
)
_SURVIVAL_UNSUPPORTED = "Survival models are not supported."

# A sentence, or a sentence with a {} for the options of a fit, and those options.
type _Hint = str | tuple[str, dict[str, object]]


class _HintTable(Mapping[str, str]):
    """Hints by name. Options are formatted on lookup, in the syntax of the interface in use."""

    def __init__(self, hints: Mapping[str, _Hint]) -> None:
        """Create a table from `hints`, whose keys are names separated by spaces."""
        self._hints = {name: hint for names, hint in hints.items() for name in names.split()}

    @override
    def __getitem__(self, name: str) -> str:
        hint = self._hints[name]
        return hint if isinstance(hint, str) else hint[0].format(format_option_advice(**hint[1]))

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._hints)

    @override
    def __len__(self) -> int:
        return len(self._hints)


_MODEL_HINTS: dict[str, _Hint] = {
    "lm aov linear linearregression": "Use ols.",
    "feols felm plm panelols": "Use ols with fixed effects, as in y ~ x | firm + year.",
    "feglm fepois": "Use glm with fixed effects, as in y ~ x | firm + year.",
    "wls": ("Use ols with {}.", {"weights": "w"}),
    "lm_robust": ("Use ols with {}.", {"cov_type": "HC2"}),
    "loess": ("Use lwlr with {}.", {"span": 0.75, "degree": 2}),
    "lowess": ("Use lwlr with {}.", {"span": 0.75}),
    "knn kernelreg": ("Use lwlr, and set bandwidth or neighbors, as in {}.", {"neighbors": 10}),
    "elasticnet elastic_net enet": ("Use lasso with {}.", {"l1_ratio": 0.5}),
    "glmnet cv_glmnet lassocv": "Use lasso, which selects alpha by cross-validation.",
    "rq quantreg quantile": ("Fit the model with {}.", {"solver": "lad", "quantile": 0.5}),
    "rlm huber huberregressor": ("Fit the model with {}.", {"solver": "huber"}),
    "pcr": ("Fit the model with {}.", {"solver": "pcr"}),
    "pls plsr plsregression": ("Fit the model with {}.", {"solver": "pls"}),
    "step stepaic": ("Use stepwise with {}.", {"criterion": "aic"}),
    "regsubsets leaps": "Use best_subset.",
    "logit logistic lrm logisticregression": ("Use glm with {}.", {"family": "binomial"}),
    "probit": ("Use glm with {}.", {"family": "binomial", "link": "probit"}),
    "logistf brglm brglm2 brglmfit firthlogit firth": (
        "Use glm with {}.",
        {"family": "binomial", "firth": True},
    ),
    "logbin binreg": ("Use glm with {}.", {"family": "binomial", "link": "log"}),
    "quasipoisson": ("Use glm with {}.", {"family": "quasipoisson"}),
    "quasibinomial fracreg": ("Use glm with {}.", {"family": "quasibinomial"}),
    "tweedie tweedieregressor cpglm": ("Use glm with {}.", {"family": "tweedie", "power": 1.5}),
    "poisson": ("Use glm with {}.", {"family": "poisson"}),
    "negativebinomial glm_nb glm.nb": ("Use glm with {}.", {"family": "negative_binomial"}),
    "polr clm orm orderedmodel ologit": ("Use glm with {}.", {"family": "ordinal"}),
    "oprobit": ("Use glm with {}.", {"family": "ordinal", "link": "probit"}),
    "multinom mnlogit": ("Use glm with {}.", {"family": "multinomial"}),
    "mlogit": (
        "Use glm with {}. Predictors that vary by alternative are not supported.",
        {"family": "multinomial"},
    ),
    "zeroinfl zeroinflatedpoisson zip": (
        "For y ~ x | z, use glm with y ~ x and {}.",
        {"family": "poisson", "zero_inflation": "~ z"},
    ),
    "zeroinflatednegativebinomialp zinb": (
        "Use glm with {}.",
        {"family": "negative_binomial", "zero_inflation": "~ z"},
    ),
    "hurdle hurdlecountmodel": (
        "For y ~ x | z, use glm with y ~ x and {}.",
        {"family": "poisson", "hurdle": "~ z"},
    ),
    "bam lineargam glmgam smooth_spline smooth.spline": "Use gam with a smooth term, s(x).",
    "arima autoreg tslm dynlm": (
        "For an autoregression, use ols with the term lag(y) and {}.",
        {"time": "year"},
    ),
    "lmer lme lme4 lmertest lmm mixedlm xtmixed": (
        "For a linear mixed model, use mixed, with a formula such as y ~ x + (1 | g)."
    ),
    "glmer glmm glmmtmb glmmpql meglm melogit binomialbayesmixedglm": (
        "For a generalized linear mixed model, use mixed with y ~ x + (1 | g) and {}.",
        {"family": "binomial"},
    ),
    "glmer_nb glmer.nb menbreg": (
        "Use mixed with y ~ x + (1 | g) and {}.",
        {"family": "negative_binomial"},
    ),
    "nlme nlmer": "A nonlinear mixed model is not supported. For a linear one, use mixed.",
    "gamm gamm4": "For a generalized additive mixed model, use gam with y ~ s(x) + (1 | g).",
    "coxph cox cph coxme phreg coxphfitter stcox": (
        f"It fits a Cox proportional hazards model. {_SURVIVAL_UNSUPPORTED}"
    ),
    "survreg psm flexsurvreg streg": (
        f"It fits a parametric survival model. {_SURVIVAL_UNSUPPORTED}"
    ),
    "surv survfit survdiff": f"It is for censored survival times. {_SURVIVAL_UNSUPPORTED}",
    "ivreg iv_robust iv2sls tsls ivregress": INSTRUMENTS_HINT,
    **{
        names: f"{model} is not supported."
        for names, model in {
            "nls nlslm curve_fit": "Nonlinear least squares",
            "clmm meologit": "Ordinal regression with random effects",
            "gologit2": "The partial proportional odds model",
            "clogit conditionallogit": "Conditional logistic regression",
            "tobit censreg": "Censored (tobit) regression",
            "betareg betamodel": "Beta regression",
            "gls glsar": "Generalized least squares with correlated errors",
            "gee geeglm": "Fitting by generalized estimating equations",
            "manova": "Multivariate analysis of variance",
        }.items()
    },
}
# A hint takes precedence over a spelling suggestion, which would offer lasso for loess.
SOLVER_HINTS = _HintTable(_MODEL_HINTS)
FUNCTION_HINTS = _HintTable(
    _MODEL_HINTS
    | {
        "read_csv read_excel read_parquet": "Use read(path).",
        "dmatrices dmatrix model_matrix": "Use design_matrices.",
        "summary_col etable stargazer": "Use compare.",
        "summary predict plot": "Call it as a method of the result, as in fit.summary().",
        "anova_lm": "Use fit.anova(type=2), or anova(reduced_fit, full_fit).",
        "cross_val_score": "Use cross_validate.",
        "train_test_split": "Use split.",
        "confusion_matrix confusionmatrix": "Use fit.confusion(test).",
        "roc_auc_score mean_squared_error": "Use fit.score(test).",
        "tukeyhsd pairwise_tukeyhsd": 'Use fit.pairs("g").',
        "emmeans": 'Use fit.means("g").',
        "ranef": "Use fit.random_effects.",
        "fixef": "Use fit.params, or fit.fixed_effects for the levels of a factor after |.",
        "varcorr": "Use fit.variance_components, or fit.cov_re.",
        "issingular": "Use fit.is_singular.",
        "simulateresiduals": 'Use fit.plot("residuals"), or fit.diagnose().',
        "check_overdispersion testdispersion testzeroinflation": "Use fit.diagnose().",
        "brant nominal_test": "Use fit.diagnose(), which tests for proportional odds.",
        "rootogram": 'Use fit.plot("rootogram").',
        "vuong": "Compare the fits by their aic, or with cross_validate.",
        "icc": "Use fit.icc.",
        "r2_nakagawa": "Use fit.rsquared_marginal and fit.rsquared_conditional.",
        "describeby": 'Use describe(data, by="g").',
    }
)
REPL_COMMAND_HINTS = {
    **dict.fromkeys(
        ("data", "read", "open", "import", "library", "attach", "read.csv", "read_csv"),
        "To load data, type: use FILE, use marketing, or use package::name",
    ),
    **dict.fromkeys(
        ("str", "names", "columns", "info", "glimpse", "dim", "summarize"), "Type: describe"
    ),
    **dict.fromkeys(("table", "tabulate", "value_counts"), "Type: count G"),
    **dict.fromkeys(("subset", "keep", "query"), "Type: filter CONDITION"),
    **dict.fromkeys(("tukey", "tukeyhsd", "contrast"), "Type: pairs G"),
    **dict.fromkeys(("emmeans", "lsmeans"), "Type: means G"),
    **dict.fromkeys(("margins", "margeff"), "Type: slopes"),
    **dict.fromkeys(("roc", "auc"), "Type: plot roc, or score"),
    **dict.fromkeys(("train", "holdout", "train_test_split"), "Type: split 0.2"),
    **dict.fromkeys(("ranef", "blup", "blups"), "Type: random_effects"),
    **dict.fromkeys(("varcorr", "icc"), "Type: variance_components, or summary"),
    **dict.fromkeys(("lmer", "lme"), "Type a formula with random effects: y ~ x + (1 | g)"),
    **dict.fromkeys(("glmer", "glmmtmb"), "Type: y ~ x + (1 | g), family=binomial"),
    **dict.fromkeys(("fixef", "params", "coefficients"), "Type: coef"),
    **dict.fromkeys(("zeta", "cutpoints"), "Type: thresholds"),
    "rootogram": "Type: plot rootogram",
    "brant": "Type: diagnose",
    "odds": "Type: coef exponentiate=true",
}
ATTRIBUTE_HINTS = {
    **dict.fromkeys(("f_test", "t_test", "wald_test"), 'Use test("x = z").'),
    **dict.fromkeys(("tidy", "summary2"), "Use coef_table(), or params."),
    **dict.fromkeys(("coef", "coef_", "coefficients", "intercept_"), "Use params."),
    **dict.fromkeys(("get_robustcov_results", "HC1_se", "HC3_se"), 'Use update(cov_type="HC3").'),
    "fit": "The model is already fitted. Omit .fit().",
    "confint": 'Use conf_int(), or conf_int(method="profile") for the intervals of R.',
    "vcov": "Use cov_params().",
    "fixef": "Use params, or fixed_effects for the levels of a factor after |.",
    "fe_params": "Use params.",
    "bse_fe": "Use bse.",
    "ranef": "Use random_effects.",
    **dict.fromkeys(("VarCorr", "varcorr", "vcomp"), "Use variance_components, or cov_re."),
    "isSingular": "Use is_singular.",
    "se": "Use bse.",
    "fitted": "Use fittedvalues.",
    "r2": "Use rsquared.",
    **dict.fromkeys(("get_margeff", "emtrends"), 'Use slopes(), or slopes("x").'),
    **dict.fromkeys(("pred_table", "confusion_matrix"), "Use confusion()."),
    "predict_proba": "Use predict, which returns probabilities for a binary or categorical response.",
    **dict.fromkeys(("zeta", "cutpoints"), "Use thresholds."),
    "prsquared": "Use rsquared, which for a GLM is the proportion of deviance explained.",
    "get_forecast": 'Use forecast(12, interval="prediction").',
    **dict.fromkeys(("emmeans", "lsmeans"), 'Use means("g").'),
    **dict.fromkeys(("t_test_pairwise", "tukeyhsd", "TukeyHSD"), 'Use pairs("g").'),
}
FORMULA_FUNCTION_HINTS = _HintTable(
    {
        "Surv": f"Surv() is the censored response of a survival model. {_SURVIVAL_UNSUPPORTED}",
        "strata strat": (
            "It stratifies a Cox model or a conditional logistic regression, which are not "
            "supported. In other models, y ~ x | g gives each stratum an intercept."
        ),
        "frailty": f"It adds a random effect to a survival model. {_SURVIVAL_UNSUPPORTED}",
        "tt": f"It adds a time-dependent term to a Cox model. {_SURVIVAL_UNSUPPORTED}",
        "cluster": (
            "For cluster-robust standard errors, remove the term and use {}.",
            {"cluster": "id"},
        ),
        "rcs": (
            "A restricted cubic spline is a natural spline. For rcs(x, 5), write ns(x, df=4), "
            "whose default knots differ; set them with knots and Boundary.knots."
        ),
        "lsp": "For a linear spline, write bs(x, degree=1, knots=c(10, 20)).",
        "pol": "For a polynomial, write poly(x, 2, raw=TRUE).",
        "catg": "For a categorical predictor, write factor(x).",
        "pspline pb": ("For a penalized spline, write s(x) and use {}.", {"solver": "gam"}),
        "lo": (
            "Loess terms are not supported. For a smooth term, write s(x) and use {}.",
            {"solver": "gam"},
        ),
        "ti t2": (
            "For a tensor product smooth that includes the main effects, write te(x, z) and "
            "use {}.",
            {"solver": "gam"},
        ),
        "shift L l": ("Write lag(x, 1), and name the time column, as in {}.", {"time": "year"}),
        "fct_lump fct_lump_min": "Use lump(g, min=10).",
        "wday weekdays": "Use weekday(date).",
        "cycle season": (
            "Use month(date). For decimal years such as 1949.083, use "
            "factor(round(12 * time) %% 12 + 1)."
        ),
        "trend": "For a linear trend, use the time column as a predictor.",
        "ln": "The natural logarithm is log(x).",
    }
)
# Maps another package's keyword to the equivalent keyword and the text that follows its "=".
_KEYWORD_HINTS = {
    "typ": ("type", ""),
    "ncomp": ("components", ""),
    **dict.fromkeys(("level", "conf_level"), ("alpha", ", which is 1 minus the confidence level")),
    **dict.fromkeys(("newdata", "exog", "data"), ("new", "")),
    **dict.fromkeys(
        ("lambda", "lam", "lambda_"),
        ("alpha", ", which is glmnet's lambda (for Gaussian ridge, divided by the response's SD)"),
    ),
    "type": ("scale", '"link" for the linear predictor; the default is the response scale'),
    "steps": ("ahead", ""),
    **dict.fromkeys(("nfolds", "cv"), ("folds", "")),
    "cov_kwds": ("cluster", '"firm" for clustered errors, or maxlags= with cov_type="HAC"'),
    "vcov": ("cov_type", '"HC1", or cluster="firm"'),
    "groups": ("cluster", ""),
    **dict.fromkeys(("zi", "ziformula", "inflate", "exog_infl"), ("zero_inflation", '"~ z"')),
    "dist": ("family", ""),
    "REML": ("reml", ""),
    **dict.fromkeys(("nAGQ", "nagq", "intpoints"), ("quadrature", "")),
    "method": ("reml", "False for maximum likelihood"),
    **dict.fromkeys(("re.form", "re_form"), ("random", "False to set the random effects to zero")),
    "sample_weight": ("weights", ""),
    **dict.fromkeys(("groupby", "split"), ("by", "")),
    "frac": ("span", ""),
    "random_state": ("seed", ""),
    "test_size": ("test", ""),
    "sep": ("delimiter", ""),
    "skiprows": ("skip", ""),
    "nrows": ("rows", ""),
    "na_values": ("missing", ""),
    "sheet_name": ("sheet", ""),
}


def format_keyword_hint(name: str, valid_names: Collection[str]) -> str:
    """Return a hint for the unknown keyword `name`, given the accepted keywords `valid_names`.

    The hint names the equivalent of another package's keyword if that equivalent is accepted,
    and otherwise falls back to a spelling suggestion.
    """
    equivalent_keyword, hint_suffix = _KEYWORD_HINTS.get(name, ("", ""))
    if equivalent_keyword in valid_names:
        return f"Use {equivalent_keyword}={hint_suffix}."
    if name in ("groups", "re_formula", "vc_formula", "random") and "reml" in valid_names:
        return _RANDOM_TERM_HINT
    if name in ("allow.new.levels", "allow_new_levels") and "random" in valid_names:
        return "Omit it. A new group always has random effects of zero."
    if (
        {name, equivalent_keyword} & {"quadrature", "reml"}
        and name != "method"
        and "formula" in valid_names
    ):
        option = equivalent_keyword or name
        return f"For a formula with random effects, use fr.mixed(formula, data, {option}=...)."
    if name == "solver":
        return "Use fit(formula, data, solver)."
    if name == "nvmax" and "criterion" in valid_names:
        return "Omit it. The criterion selects the size, and path lists the models visited."
    return format_suggestion(name, valid_names, limit=len(valid_names)) or "It takes no options."


def raise_missing_attribute(name: str) -> NoReturn:
    """Raise the error for an unknown attribute `name`, as the package's `__getattr__`.

    A function name from another package raises `NotAvailableError` with a hint. Any other name
    raises a plain `AttributeError`.
    """
    if name.lower() in FUNCTION_HINTS:
        raise NotAvailableError(f"formulareg has no {name}. {FUNCTION_HINTS[name.lower()]}")
    raise AttributeError(f"module 'formulareg' has no attribute {name!r}")
