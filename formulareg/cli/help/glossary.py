"""Statistical terms, and the REPL lines that apply each."""

from formulareg.cli.help.entries import (
    ADDITIVE_MODEL,
    DATA,
    FACTOR_MODEL,
    INTERACTION_MODEL,
    LASSO_MODEL,
    LINEAR_MODEL,
    LOGISTIC_MODEL,
    MIXED_MODEL,
    ORDINAL_MODEL,
    TIME_SERIES_MODEL,
    HelpEntry,
)

# Each key lists the synonyms of a term, separated by commas.
GLOSSARY = {
    "formula, linear regression, multiple regression, least squares, lm, regress": HelpEntry(
        "A formula is response ~ terms. + adds a term, - removes one, a:b is an interaction, "
        "a * b is a + b + a:b, and a dot is every other column. Quote a name that has spaces "
        "with backticks. The default solver is ordinary least squares.",
        (*DATA, "Sales ~ TV * Radio + Ethnicity"),
    ),
    "logistic regression, logit, probit, binary response, classification": HelpEntry(
        "Logistic regression models the probability of a binary response. It is the binomial "
        "family of the glm solver. link=probit gives probit regression.",
        (*LOGISTIC_MODEL, "coef exponentiate=true", "confusion"),
    ),
    "separation, firth, penalized likelihood": HelpEntry(
        "Under separation, some estimates of a logistic regression are infinite. The glm setting "
        "firth=true maximizes Firth's penalized likelihood, whose estimates are finite.",
        (
            "use datasets::mtcars",
            "solver glm family=binomial firth=true",
            "vs ~ factor(cyl)",
            "confint method=profile",
        ),
    ),
    "quasi-likelihood, quasipoisson, quasibinomial, tweedie": HelpEntry(
        "The quasipoisson and quasibinomial families estimate a dispersion. The tweedie family has "
        "a variance proportional to the mean to a power. A power below 2 allows exact zeros.",
        ("use MASS::quine", "solver glm family=tweedie power=1.5", "Days ~ Eth + Age"),
    ),
    "relative risk, risk ratio, log-binomial": HelpEntry(
        "With link=log, the exponentiated coefficients of a binomial model are risk ratios.",
        (
            "use MASS::birthwt",
            "solver glm family=binomial link=log",
            "low ~ smoke + ht",
            "coef exponentiate=true",
        ),
    ),
    "odds ratio, rate ratio, incidence rate ratio": HelpEntry(
        "An exponentiated coefficient is an odds ratio under the logit link, and a rate ratio "
        "under the log link. summary, coef, confint, compare, report and plot coefficients take "
        "exponentiate=true.",
        (*LOGISTIC_MODEL, "coef exponentiate=true"),
    ),
    "generalized linear model, poisson regression, count data, overdispersion, negative binomial": HelpEntry(
        "family= selects a generalized linear model. Use poisson for counts, and "
        "negative_binomial if they are overdispersed, which diagnose tests.",
        (
            "use datasets::warpbreaks",
            "breaks ~ wool + tension, family=poisson",
            "family=negative_binomial",
        ),
    ),
    "ordinal, ordinal regression, ordered logit, ordered probit, proportional odds": HelpEntry(
        "family=ordinal models a response with ordered levels, such as a rating. A positive "
        "coefficient favors the later levels. For a response of text, list the levels from lowest "
        'to highest, as in factor(y, levels=["low", "high"]). link=probit gives the ordered probit.',
        (*ORDINAL_MODEL, "thresholds", "predict temp=cold,warm"),
    ),
    "multinomial, multinomial logistic regression, multinomial logit, categorical response": HelpEntry(
        "family=multinomial models a response with unordered levels. Each level has coefficients "
        "for its log-odds against the first level.",
        ("use carData::Womenlf", "partic ~ hincome + children, family=multinomial", "confusion"),
    ),
    "hurdle, zero inflation, zero-inflated model, hurdle model, excess zeros": HelpEntry(
        "These give a poisson or negative_binomial model a second equation, the zero part. With "
        "zero_inflation it is the log-odds of a structural zero, and with hurdle the log-odds of "
        "a positive count. The value none removes it.",
        (
            "use pscl::bioChemists",
            "art ~ fem + ment, family=poisson, zero_inflation=~ ment",
            "hurdle=~ ment + kid5",
            "drop zero:kid5",
            "hurdle=none",
        ),
    ),
    "heteroscedasticity, heteroskedasticity, Breusch-Pagan, robust standard errors, sandwich": HelpEntry(
        "Heteroscedasticity is a nonconstant error variance, which invalidates the classical "
        "standard errors. diagnose tests for it. Use heteroscedasticity-consistent standard errors "
        "(HC0 to HC3), weights, or a transformation of the response.",
        (*LINEAR_MODEL, "plot scale_location", "cov_type=HC3"),
    ),
    "clustered standard errors, repeated measures": HelpEntry(
        "Clustered standard errors allow any correlation among the errors within a group. Two "
        "columns, separated by a comma, give two-way clustering.",
        ("use datasets::ChickWeight", "weight ~ Time", "cluster=Chick"),
    ),
    "few clusters, CR2, Bell-McCaffrey, wild cluster bootstrap": HelpEntry(
        "With few or very unequal clusters, clustered standard errors are too small. Use CR2 "
        "standard errors, which have their own degrees of freedom, or the wild cluster bootstrap.",
        (
            "use plm::Grunfeld",
            "inv ~ value + capital, cluster=firm",
            "test capital = 0 method=wild",
            "cov_type=CR2",
        ),
    ),
    "Driscoll-Kraay, cross-sectional dependence": HelpEntry(
        "Driscoll-Kraay standard errors allow correlation between the units of a panel, and "
        "between nearby periods. They need many periods.",
        ("use plm::Grunfeld", "time year", "inv ~ value + capital, cov_type=DK maxlags=3"),
    ),
    "autocorrelation, serial correlation, Newey-West, Durbin-Watson": HelpEntry(
        "Autocorrelated errors invalidate the classical standard errors. diagnose tests for them. "
        "Use Newey-West (HAC) standard errors, or add lags to the model.",
        (*TIME_SERIES_MODEL, "plot acf", "cov_type=HAC maxlags=4"),
    ),
    "multicollinearity, collinearity, variance inflation factor": HelpEntry(
        "Multicollinearity is a near linear dependence among predictors, which inflates standard "
        "errors. vif measures it. Drop a term, or use ridge regression.",
        (*LINEAR_MODEL, "vif", "solver=ridge"),
    ),
    "nonlinearity, linearity, polynomial regression, quadratic": HelpEntry(
        "diagnose tests for nonlinearity, and partial residual plots show it. Add powers with "
        "poly or I, or fit a smooth.",
        (*LINEAR_MODEL, "plot partial", "update . ~ poly(TV, 2) + Radio"),
    ),
    "spline, smoothing, generalized additive model": HelpEntry(
        "s(x) is a penalized spline, which requires the gam solver. bs and ns are regression "
        "splines, which any solver fits.",
        (*ADDITIVE_MODEL, "plot smooths"),
    ),
    "normality, Q-Q plot, Jarque-Bera": HelpEntry(
        "diagnose tests the normality of the residuals, and a Q-Q plot shows how they depart.",
        (*LINEAR_MODEL, "plot qq"),
    ),
    "outlier, influential observation, leverage, hat values, Cook's distance, "
    "studentized residual": HelpEntry(
        "An outlier has a large studentized residual, and a high-leverage observation has unusual "
        "predictors. Cook's distance measures their effect on the fit. Refit without an "
        "observation by its row label.",
        (*LINEAR_MODEL, "outliers", "influence", 'update subset="index != 5"'),
    ),
    "robust regression, M-estimation, quantile regression, median regression": HelpEntry(
        "The huber solver downweights outliers in the response. The lad solver fits a "
        "conditional quantile, by default the median.",
        (*LINEAR_MODEL, "solver=huber", "solver=lad quantile=0.9"),
    ),
    "transformation, Box-Cox, back-transformation, geometric mean": HelpEntry(
        "boxcox estimates a power transformation of the response. scale=original back-transforms "
        "predictions and means from a log or a square root.",
        (*FACTOR_MODEL, "boxcox", "update log(Sales) ~ .", "means Ethnicity scale=original"),
    ),
    "average marginal effect, margins, simple slopes, moderation, moderator, interaction": HelpEntry(
        "An average marginal effect is the derivative of the prediction, averaged over the rows. "
        "With an interaction, it depends on the moderator.",
        (*INTERACTION_MODEL, "slopes TV Radio=10,40", "plot slopes TV Radio"),
    ),
    "estimated marginal means, emmeans, lsmeans, post hoc tests, multiple comparisons, "
    "Tukey HSD, Dunnett": HelpEntry(
        "means adjusts the mean of each level for the other predictors, and pairs tests their "
        "differences.",
        (*FACTOR_MODEL, "means Ethnicity", "pairs Ethnicity adjust=dunnett"),
    ),
    "analysis of variance, ANCOVA, F test, likelihood ratio test, nested models": HelpEntry(
        "anova tests each term of a model, or compares nested models.",
        (*FACTOR_MODEL, "anova type=2", "drop Ethnicity", "anova m2 m1"),
    ),
    "hypothesis test, Wald test, t test, p-value, standard error, confidence interval, "
    "delta method": HelpEntry(
        "coef shows the standard error, test and confidence interval of each coefficient. test "
        "evaluates any other hypothesis.",
        (*LINEAR_MODEL, "coef alpha=0.1", "test Radio / TV = 3"),
    ),
    "categorical variable, dummy variable, reference level, contrast": HelpEntry(
        "A text column is a factor, with a dummy variable for each level but the reference. C "
        "makes a factor of any column, and sets its reference level or contrast.",
        (*DATA, 'Sales ~ C(Ethnicity, ref="Asian")'),
    ),
    "fixed effects, panel data, within estimator": HelpEntry(
        "Factors after | are absorbed as fixed effects. firm[year] adds a slope for each firm.",
        ("use plm::Grunfeld", "inv ~ value | firm + year, cluster=firm"),
    ),
    "mixed model, random effects, random intercept, multilevel model": HelpEntry(
        "A term such as (1 | g) gives each level of g a random intercept, and (x | g) also a "
        "random slope. It selects the mixed solver, for repeated measures and nested or crossed "
        "groups.",
        (*MIXED_MODEL, "variance_components", "reml=false", "predict Days=5 random=false"),
    ),
    "regularization, penalized regression, shrinkage, elastic net, glmnet": HelpEntry(
        "The ridge and lasso solvers choose their penalty by cross-validation, unless alpha is "
        "given. An l1_ratio below 1 gives the elastic net.",
        (*LASSO_MODEL, "plot path", "l1_ratio=0.5"),
    ),
    "model selection, variable selection, AIC, BIC, R-squared": HelpEntry(
        "compare shows R-squared and information criteria side by side. step and the best_subset "
        "solver search for terms.",
        (*DATA, "Sales ~ .", "step criterion=aic", "compare"),
    ),
    "cross-validation, overfitting, test set, holdout, RMSE": HelpEntry(
        "cv estimates prediction error on new data. split holds out a test set for score.",
        (*LINEAR_MODEL, "cv folds=5"),
    ),
    "confusion matrix, ROC curve, AUC, predicted probability": HelpEntry(
        "For a binomial model, predict gives probabilities, confusion classifies them, and score "
        "includes the area under the ROC curve.",
        (*LOGISTIC_MODEL, "confusion", "score", "plot roc"),
    ),
    "prediction interval": HelpEntry(
        "A prediction interval covers a new observation, and a confidence interval the mean.",
        (*LINEAR_MODEL, "predict TV=100 Radio=20 interval=prediction"),
    ),
    "weighted least squares, WLS, frequency weights": HelpEntry(
        "weights are inversely proportional to the error variance. freq_weights are counts of "
        "identical observations.",
        (*LINEAR_MODEL, 'update weights="1 / TV"'),
    ),
    "missing values, imputation, NA": HelpEntry(
        "Fits drop incomplete rows by default. describe counts the missing values of each column.",
        ("use datasets::airquality", "describe", "Ozone ~ impute(Solar.R) + Wind"),
    ),
    "time series, autoregression": HelpEntry(
        "Set time, fit a model with lags, and forecast.", (*TIME_SERIES_MODEL, "forecast 5")
    ),
    "local regression, loess, lowess": HelpEntry(
        "The lwlr solver fits local polynomials. With span and degree=2, it is R's loess.",
        (*DATA, "Sales ~ TV, solver=lwlr span=0.75 degree=2"),
    ),
    "box plot, scatterplot, scatterplot matrix": HelpEntry(
        "look plots the data, in a form that depends on the number and types of the columns.",
        (*DATA, "look Sales Ethnicity", "look Sales TV Radio"),
    ),
    "regression table, Word, Excel, LaTeX, docx, xlsx, redirection": HelpEntry(
        "> FILE writes the table of any command, at its full width, as docx, xlsx, csv, tsv, tex, "
        "html, md, json or txt.",
        (*LINEAR_MODEL, "compare stars > table.docx", "coef > coefficients.xlsx"),
    ),
}
