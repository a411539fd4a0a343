# Writes mixed.json: linear mixed models by lme4, with the tests of lmerTest and emmeans.
suppressMessages({ library(lmerTest); library(emmeans) })
emm_options(lmer.df = "satterthwaite")
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))

# The columns get the types of a CSV file: numbers, or unordered factors with sorted levels.
load_data <- function(name) {
  data <- as.data.frame(eval(parse(text = name)))
  data[] <- lapply(data, function(x) type.convert(as.character(x), as.is = FALSE))
  data
}

# `of` is the factor whose marginal means and pairwise comparisons are recorded.
build_case <- function(data, formula, of = NULL, reml = NULL) {
  fit <- do.call(lmer, list(as.formula(formula), load_data(data), is.null(reml), control))
  table <- coef(summary(fit))
  expect <- list(
    r_names = I(rownames(table)), params = I(unname(table[, 1])), bse = I(unname(table[, 2])),
    df = I(unname(table[, 3])), llf = c(logLik(fit)), scale = sigma(fit)^2,
    cov_re = lapply(VarCorr(fit), function(covariance) I(c(covariance))),
    fitted = unname(head(fitted(fit), 5)), is_singular = isSingular(fit)
  )
  if (nrow(table) > 1) {
    tests <- anova(fit)
    expect$anova <- list(F = I(tests$`F value`), df_resid = I(tests$DenDF))
  }
  if (!is.null(of)) {
    grid <- emmeans(fit, of)
    expect$means <- list(mean = summary(grid)$emmean, se = summary(grid)$SE)
    expect$pairs <- list(se = summary(pairs(grid))$SE, pvalue = summary(pairs(grid))$p.value)
  }
  case <- list(kind = "mixed", data = data, formula = formula, of = of, reml = reml, expect = expect)
  Filter(Negate(is.null), case)
}

jsonlite::write_json(list(
  build_case("lme4::sleepstudy", "Reaction ~ Days + (Days | Subject)"),
  build_case("lme4::sleepstudy", "Reaction ~ Days + (Days || Subject)"),
  build_case("MASS::oats", "Y ~ N * V + (1 | B/V)", of = "V"),
  build_case("lme4::Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
  build_case("lme4::Dyestuff2", "Yield ~ 1 + (1 | Batch)"),
  build_case("nlme::Orthodont", "distance ~ age * Sex + (age | Subject)", reml = FALSE),
  build_case("lme4::InstEval", "y ~ service + (1 | s) + (1 | d) + (1 | dept)")
), "mixed.json", auto_unbox = TRUE, digits = NA)
