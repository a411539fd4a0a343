# Writes glmm.json: generalized mixed models by glmmTMB, and by glmer where there is quadrature.
suppressMessages({ library(glmmTMB); library(lme4) })
families <- list(binomial = binomial, negative_binomial = nbinom2)

fit_case <- function(data, formula, family, quadrature = 1) {
  case <- list(kind = "glmm", data = data, formula = formula, family = family)
  frame <- eval(parse(text = data))
  if (quadrature > 1) {
    fit <- glmer(as.formula(formula), frame, families[[family]], nAGQ = quadrature)
    expect <- list(params = unname(fixef(fit)), bse = unname(sqrt(diag(as.matrix(vcov(fit))))),
                   cov_re = lapply(VarCorr(fit), as.list))
    return(c(case, list(quadrature = quadrature, expect = expect)))
  }
  fit <- glmmTMB(as.formula(formula), frame, families[[family]])
  table <- coef(summary(fit))$cond
  expect <- list(r_names = rownames(table), params = unname(table[, 1]), bse = unname(table[, 2]),
                 llf = as.numeric(logLik(fit)), cov_re = lapply(VarCorr(fit)$cond, as.list))
  if (family == "negative_binomial") expect$theta <- sigma(fit)
  c(case, list(expect = expect))
}

herds <- "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
jsonlite::write_json(list(
  fit_case("lme4::cbpp", herds, "binomial"),
  fit_case("lme4::cbpp", herds, "binomial", 25),
  fit_case("lme4::VerbAgg", "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "binomial"),
  fit_case("lme4::grouseticks", "TICKS ~ factor(YEAR) + scale(HEIGHT) + (1 | BROOD) + (1 | LOCATION)",
           "negative_binomial")
), "glmm.json", auto_unbox = TRUE, digits = NA)
