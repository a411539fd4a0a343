# Marginal effects, marginal means and expected frequencies of models with several equations.
# Run from this directory: Rscript equation_effects.R
suppressMessages({
  library(MASS); library(nnet); library(pscl); library(splines)
  library(emmeans); library(marginaleffects)
})
set.seed(1)
n <- 240
d <- data.frame(
  x = round(rnorm(n), 2), z = round(rnorm(n), 2), g = sample(c("a", "b", "c"), n, TRUE),
  b = rbinom(n, 1, 0.4), t = round(runif(n, 0.5, 2), 2), w = sample(1:3, n, TRUE),
  id = sample(30, n, TRUE)
)
d$y <- findInterval(d$x + 0.6 * (d$g == "b") + 0.5 * d$b + rlogis(n), c(-0.5, 1.2))
d$k <- rnbinom(n, 3, mu = d$t * exp(1 + 0.4 * d$x + 0.3 * d$b)) * rbinom(n, 1, plogis(1 - d$z))
data <- d
d$y <- factor(d$y)
d$g <- factor(d$g)

control <- list(reltol = 1e-15, maxit = 2000)
fits <- list(
  ordinal = polr(y ~ x * g + z + b, d, weights = w, Hess = TRUE, control = control),
  probit = polr(y ~ ns(x, 3) + g + z + b, d, method = "probit", Hess = TRUE, control = control),
  multinomial = multinom(y ~ x * g + z + b, d, w, Hess = TRUE, trace = FALSE, reltol = 1e-16, maxit = 2000),
  zero_inflated = zeroinfl(k ~ x * g + b + offset(log(t)) | z + x, d, weights = w, reltol = 1e-15),
  hurdle = hurdle(k ~ x * g + b | z + g, d, dist = "negbin", reltol = 1e-15)
)

extract_slopes <- function(table, ...) {
  table <- as.data.frame(table)
  keys <- intersect(c("group", ..., "contrast"), names(table))
  unname(as.matrix(table[do.call(order, table[keys]), c("estimate", "std.error")]))
}
extract_means <- function(grid) unname(cbind(predict(grid), sqrt(diag(vcov(grid)))))

describe_fit <- function(fit) {
  is_count <- inherits(fit, c("zeroinfl", "hurdle"))
  weights <- if (is.null(fit$call$weights)) rep(1, n) else d$w
  compute_slopes <- function(variable, data = d, ...) {
    avg_slopes(fit, newdata = cbind(data, u = weights), variables = variable, wts = "u",
               numderiv = "richardson", ...)
  }
  means <- if (is_count) emmeans(fit, ~g, at = list(t = 1)) else emmeans(fit, ~ g | y, mode = "prob")
  result <- list(
    x = extract_slopes(compute_slopes("x")),
    z = extract_slopes(compute_slopes("z")),
    g = extract_slopes(compute_slopes("g")),
    x_by_g = extract_slopes(compute_slopes("x", by = "g"), "g"),
    g_at_z = extract_slopes(compute_slopes("g", transform(d, z = 1))),
    means = extract_means(means),
    pairs = extract_means(pairs(means, reverse = TRUE))
  )
  if (inherits(fit, "polr")) result$latent <- extract_means(emmeans(fit, ~g, mode = "latent"))
  if (is_count) result$frequencies <- unname(colSums(weights * predict(fit, type = "prob"))[1:10])
  result
}

# emmeans would otherwise fix the offset at the mean of log(t).
answers <- lapply(fits, describe_fit)
answers$zero_inflated[c("means", "pairs")] <- local({
  means <- emmeans(fits$zero_inflated, ~g, offset = 0, at = list(t = 1))
  list(extract_means(means), extract_means(pairs(means, reverse = TRUE)))
})
answers$poisson$frequencies <- unname(
  colSums(d$w * predprob(glm(k ~ x + g + offset(log(t)), poisson, d, w)))[1:10]
)
answers$negative_binomial$frequencies <- unname(colSums(predprob(glm.nb(k ~ x + g, d)))[1:10])
jsonlite::write_json(c(list(data = as.list(data)), answers), "equation_effects.json", digits = 9)
