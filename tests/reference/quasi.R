# Writes quasi.json: the quasi and Tweedie families, the log-binomial model, Firth's method, profile
# intervals, and the test of a Poisson against a negative binomial. Run: Rscript quasi.R
library(MASS)
library(statmod)
library(logistf)
library(mgcv)
control <- glm.control(1e-14, 1000)

describe_glm <- function(data, formula, options, family, ...) {
  fit <- do.call(glm, list(as.formula(formula), family, get(sub(".*::", "", data)), control = control, ...))
  test <- if (family$family == "binomial") "Chisq" else "F"
  table <- anova(fit, test = test)
  limits <- if (family$family != "binomial") suppressMessages(confint(profile(fit, del = 0.05, maxsteps = 99)))
  list(
    data = data, formula = formula, options = options, params = coef(fit), bse = sqrt(diag(vcov(fit))),
    pvalues = coef(summary(fit))[, 4], scale = summary(fit)$dispersion, deviance = deviance(fit),
    null_deviance = fit$null.deviance, anova = table[-1, ncol(table)], limits = unname(limits)
  )
}
days <- "Days ~ Eth + Sex + Age"
weight <- "bwt ~ lwt + smoke + ui"
glms <- list(
  describe_glm("MASS::quine", days, list(family = "quasipoisson"), quasipoisson()),
  describe_glm("MASS::quine", days, list(family = "quasipoisson", link = "sqrt"), quasipoisson("sqrt")),
  describe_glm("MASS::Insurance", "Claims ~ factor(District) + offset(log(Holders))", list(family = "quasipoisson"), quasipoisson()),
  describe_glm("MASS::menarche", "cbind(Menarche, Total - Menarche) ~ Age", list(family = "quasibinomial"), quasibinomial()),
  describe_glm("MASS::quine", days, list(family = "tweedie", power = 1.5), tweedie(1.5, 0)),
  describe_glm("MASS::quine", days, list(family = "tweedie", power = 1), tweedie(1, 0)),
  describe_glm("MASS::birthwt", weight, list(family = "tweedie", power = 2, link = "inverse"), tweedie(2, -1)),
  describe_glm("MASS::birthwt", weight, list(family = "tweedie", power = 3, link = "identity"), tweedie(3, 1)),
  # Without start=, R finds no valid coefficients.
  describe_glm("MASS::birthwt", "low ~ lwt + smoke + ht", list(family = "binomial", link = "log"), binomial("log"), start = c(-1, 0, 0, 0))
)

describe_gam <- function(options, family) {
  fit <- gam(npreg ~ s(age, bs = "cr") + bmi, family, Pima.tr, method = "REML")
  list(options = options, fitted = fitted(fit)[1:10], scale = fit$scale, se = summary(fit)$se[["bmi"]])
}
gams <- list(describe_gam(list(family = "quasipoisson"), quasipoisson()))

describe_firth <- function(data, formula) {
  tolerances <- list(lconv = 1e-12, xconv = 1e-10, maxit = 1000)
  fit <- do.call(logistf, list(
    as.formula(formula), eval(parse(text = data)),
    control = do.call(logistf.control, c(tolerances, gconv = 1e-10)),
    plcontrol = do.call(logistpl.control, tolerances)
  ))
  list(
    data = data, formula = formula, params = coef(fit), limits = unname(cbind(fit$ci.lower, fit$ci.upper)),
    pvalues = fit$prob
  )
}
firth <- list(
  describe_firth("MASS::birthwt", "low ~ age + lwt + smoke + ht"),
  describe_firth("datasets::mtcars", "vs ~ I(cyl == 8) + am") # quasi-complete separation
)

poisson_fit <- glm(ftv ~ age + lwt, poisson, birthwt)
negative_binomial_fit <- glm.nb(ftv ~ age + lwt, birthwt, control = glm.control(1e-12, 100))
answers <- list(
  glms = glms, gams = gams, firth = firth,
  overdispersion_chi2 = 2 * c(logLik(negative_binomial_fit) - logLik(poisson_fit)),
  negative_binomial_limits = unname(suppressMessages(confint(negative_binomial_fit)))
)
writeLines(jsonlite::toJSON(answers, digits = 10, auto_unbox = TRUE, pretty = TRUE, null = "null"), "quasi.json")
