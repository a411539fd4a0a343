# Writes mixed_inference.json: tests and intervals of linear mixed models.
suppressMessages({ library(lmerTest); library(emmeans) })
emm_options(lmer.df = "satterthwaite")
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
fit_mixed <- function(formula, data, ...) {
  do.call(lmer, list(as.formula(formula), data, control = control, ...))
}
list_test <- function(table) list(llf = table$logLik, aic = table$AIC, bic = table$BIC,
                                  df = table$Df[2], chi2 = table$Chisq[2], pvalue = table$Pr[2])

sleep <- lme4::sleepstudy
sleep$w <- 1 + seq_len(180) %% 3
slopes <- fit_mixed("Reaction ~ Days + (Days | Subject)", sleep)
intercepts <- fit_mixed("Reaction ~ Days + (1 | Subject)", sleep)
weighted <- lmer(Reaction ~ Days + (1 | Subject), sleep, control = control, weights = w)
machines <- as.data.frame(nlme::Machines)
compare_machines <- function(formula) list_test(anova(
  fit_mixed(formula, machines), fit_mixed("score ~ Machine + (0 + Machine | Worker)", machines),
  refit = FALSE
))
likelihood_ratio <- list(
  fixed = list_test(anova(fit_mixed("Reaction ~ 1 + (Days | Subject)", sleep), slopes)),
  slope = list_test(anova(intercepts, slopes, refit = FALSE)),
  correlation = list_test(
    anova(fit_mixed("Reaction ~ Days + (Days || Subject)", sleep), slopes, refit = FALSE)
  ),
  ols = list_test(anova(weighted, lm(Reaction ~ 1, sleep, weights = w))),
  ols_reml = list(llf = rev(ranova(intercepts)$logLik), chi2 = ranova(intercepts)$LRT[2]),
  compound_symmetry = compare_machines("score ~ Machine + (1 | Worker/Machine)"),
  several_variances = compare_machines("score ~ Machine + (1 | Worker)")
)

oats <- MASS::oats[seq_len(72) %% 7 != 0 & seq_len(72) > 3, ]
unbalanced <- fit_mixed("Y ~ N * V + (1 | B/V)", oats)
list_anova <- function(type) with(anova(unbalanced, type = type),
                                  list(df = NumDF, F = `F value`, df_resid = DenDF, pvalue = `Pr(>F)`))
grid <- emmeans(fit_mixed("Y ~ N + V + (1 | B/V)", oats), "V")
list_contrasts <- function(method, adjust) {
  with(summary(contrast(grid, method), adjust = adjust, infer = TRUE),
       list(se = SE, df = df, pvalue = p.value, lower = lower.CL))
}

list_shares <- function(fit) {
  rsquared <- performance::r2_nakagawa(fit)
  list(icc = performance::icc(fit)$ICC_adjusted, rsquared_marginal = unname(rsquared$R2_marginal),
       rsquared_conditional = unname(rsquared$R2_conditional))
}

list_intervals <- function(fixed, random, data) {
  # The default step of the Hessian is too small for a correlation near zero.
  control <- nlme::lmeControl(minAbsParApVar = 2, .relStep = 1e-4)
  bounds <- nlme::intervals(nlme::lme(fixed, data, random, control = control), which = "var-cov")
  unname(rbind(as.matrix(do.call(rbind, rev(bounds$reStruct))), bounds$sigma))
}

set.seed(1)
list_estimates <- function(fit) c(fixef(fit), as.data.frame(VarCorr(fit))$sdcor)
replicates <- lme4::bootMer(slopes, list_estimates, 2000)$t

jsonlite::write_json(list(
  likelihood_ratio = likelihood_ratio,
  anova = lapply(1:3, list_anova),
  tukey = list_contrasts("revpairwise", "tukey"),
  dunnett = list_contrasts("trt.vs.ctrl", "mvt"),
  shares = list(sleepstudy = list_shares(slopes), oats = list_shares(unbalanced)),
  intervals = list(sleepstudy = list_intervals(Reaction ~ Days, ~ Days | Subject, sleep),
                   oats = list_intervals(Y ~ N * V, ~ 1 | B / V, oats)),
  bootstrap = list(se = unname(apply(replicates, 2, sd, na.rm = TRUE)),
                   quartiles = unname(apply(replicates, 2, quantile, c(0.25, 0.75), na.rm = TRUE)))
), "mixed_inference.json", auto_unbox = TRUE, digits = NA)
