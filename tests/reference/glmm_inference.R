# Writes glmm_inference.json: tests, predictions and R-squared of generalized mixed models.
suppressMessages({ library(glmmTMB); library(emmeans); library(performance) })
list_partition <- function(fit) unname(c(icc(fit)$ICC_adjusted, rev(unlist(r2_nakagawa(fit)))))
list_test <- function(reduced, full) {
  list(llf = c(logLik(reduced), logLik(full)), chi2 = anova(reduced, full)$Chisq[2])
}
predict_link <- function(fit, data, ...) {
  lapply(predict(fit, data, se.fit = TRUE, ...), unname)
}

herds <- lme4::cbpp
binomial_fit <- glmmTMB(cbind(incidence, size - incidence) ~ period + (1 | herd), herds, binomial)
cattle <- herds[rep(seq_len(nrow(herds)), herds$size), ]
cattle$is_sick <- as.numeric(sequence(herds$size) <= cattle$incidence)
slopes <- fixef(binomial_fit)$cond[-1]
set.seed(1)
replicates <- sapply(simulate(binomial_fit, 1000), function(response) {
  fit <- lme4::glmer(response ~ period + (1 | herd), herds, binomial)
  c(lme4::fixef(fit), lme4::getME(fit, "theta"))
})

sleep <- lme4::sleepstudy
gamma_fit <- glmmTMB(Reaction ~ Days + (1 | Subject), sleep, Gamma("log"))
count_fit <- glmmTMB(TICKS ~ YEAR + (1 | BROOD), lme4::grouseticks, nbinom2)

jsonlite::write_json(list(
  binomial = list(
    partition = list_partition(glmmTMB(is_sick ~ period + (1 | herd), cattle, binomial)),
    wald_chi2 = drop(slopes %*% solve(vcov(binomial_fit)$cond[-1, -1], slopes)),
    test = list_test(update(binomial_fit, . ~ period), binomial_fit),
    means = as.data.frame(emmeans(binomial_fit, "period", type = "response"))[-1],
    known = predict_link(binomial_fit, herds[1:6, ]),
    population = predict_link(binomial_fit, herds[1:6, ], re.form = NA),
    quartiles = unname(apply(replicates, 1, quantile, c(0.25, 0.75)))
  ),
  gamma = list(partition = list_partition(gamma_fit), scale = sigma(gamma_fit)^2,
               test = list_test(update(gamma_fit, . ~ Days), gamma_fit)),
  negative_binomial = list(partition = list_partition(count_fit), theta = sigma(count_fit),
                           test = list_test(update(count_fit, . ~ YEAR), count_fit))
), "glmm_inference.json", auto_unbox = TRUE, digits = NA, dataframe = "columns")
