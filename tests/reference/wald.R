# Wald inference for quantile and Huber regression, and the delta method. Writes wald.json.
suppressMessages({
  library(car)
  library(emmeans)
  library(quantreg)
})

set.seed(1)
row_count <- 151
data <- data.frame(
  x = round(runif(row_count, 1, 10), 3), z = round(rnorm(row_count), 3),
  g = sample(c("a", "b", "c"), row_count, TRUE), h = sample(c("u", "v"), row_count, TRUE)
)
data$y <- round(with(data, 1 + x / 2 - z + (g == "b") * (1 + z / 2) + rt(row_count, 4)), 5)
data$count <- rpois(row_count, exp(0.5 + data$x / 10 - data$z / 4))
model_formula <- y ~ x + z + g + h + z:g + g:h
new_data <- data[1:4, ]

fit_huber <- function() {
  fit <- MASS::rlm(model_formula, data, acc = 1e-13, maxit = 1000)
  list(params = coef(fit), covariance = vcov(fit))
}
fit_lad <- function() {
  fit <- rq(model_formula, 0.37, data)
  covariance <- summary(fit, se = "nid", covariance = TRUE)$cov
  dimnames(covariance) <- list(names(coef(fit)), names(coef(fit)))
  list(params = coef(fit), covariance = covariance,
       confidence = unname(predict(fit, new_data, interval = "confidence", se = "nid")))
}

# car and emmeans take the coefficients from a model object, and the covariance as an argument.
build_lm <- function(estimates) {
  fit <- lm(model_formula, data)
  fit$coefficients <- estimates$params
  fit
}
compute_anova <- function(estimates, type) {
  table <- car:::Anova.default(build_lm(estimates), type = type, test.statistic = "F",
                               vcov. = estimates$covariance)
  unname(as.matrix(table[attr(terms(model_formula), "term.labels"), ]))
}
compute_inference <- function(fit_model) {
  estimates <- fit_model()
  fit <- build_lm(estimates)
  covariance <- estimates$covariance
  means <- suppressMessages(emmeans(fit, "g", vcov. = covariance))
  pair_table <- summary(pairs(means, reverse = TRUE), infer = TRUE)
  slope <- summary(emtrends(fit, ~ 1, "z", vcov. = covariance, weights = "cells"))
  joint_test <- linearHypothesis(fit, c("x = 0.5", "z + gb = 0"), vcov. = covariance)
  result <- list(
    params = unname(estimates$params), covariance = unname(covariance),
    confidence = estimates$confidence, anova_2 = compute_anova(estimates, 2),
    joint_test = c(joint_test$F[2], joint_test$`Pr(>F)`[2]),
    means = unname(as.matrix(summary(means)[c("emmean", "SE", "lower.CL", "upper.CL")])),
    pairs = unname(as.matrix(pair_table[c("estimate", "SE", "p.value", "lower.CL", "upper.CL")])),
    slope = c(slope$z.trend, slope$SE, slope$lower.CL, slope$upper.CL),
    ratio = unname(unlist(deltaMethod(estimates$params, "x / z", covariance)[1:2]))
  )
  previous_options <- options(contrasts = c("contr.sum", "contr.poly"))
  on.exit(options(previous_options))
  c(result, list(anova_3 = compute_anova(fit_model(), 3)))
}

expressions <- c("-x / (2 * z)", "x * z", "x^2 - z^3", "x^z", "exp(x) / (1 + exp(z))",
                 "log(x) + sqrt(-z)", "2^x")
compute_delta_method <- function(fit) {
  sapply(expressions, simplify = FALSE, function(text) unname(unlist(deltaMethod(fit, text)[1:2])))
}
control <- glm.control(epsilon = 1e-14)
jsonlite::write_json(
  list(
    data = as.list(data), huber = compute_inference(fit_huber), lad = compute_inference(fit_lad),
    delta_ols = compute_delta_method(lm(y ~ x + z, data)),
    delta_poisson = compute_delta_method(glm(count ~ x + z, poisson, data, control = control))
  ),
  "wald.json", digits = 13, null = "null"
)
