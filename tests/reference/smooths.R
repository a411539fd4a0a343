# Writes smooths.json: mgcv's answers on simulated rows, which the file holds too.
library(mgcv)
set.seed(7)
n <- 300
d <- data.frame(x = runif(n), z = rexp(n), hour = runif(n, 0, 24), u = rnorm(n),
                w = sample(1:3, n, TRUE), g = factor(sample(c("a", "b", "c"), n, TRUE)),
                id = factor(sprintf("p%02d", sample(20, n, TRUE))))
link <- sin(5 * d$x) * (1 + 0.4 * (d$g == "b")) + 0.5 * cos(d$hour * pi / 12) +
  0.4 * sqrt(d$z) * d$x + 0.3 * d$u * d$x^2 + rnorm(20, sd = 0.4)[d$id]
d$y <- link + rnorm(n, sd = 0.5)
d$yes <- rbinom(n, 1, plogis(1.5 * link))
d$count <- rpois(n, exp(link))
d$spread <- rnbinom(n, mu = exp(link + 1), size = 3)
d$size <- exp(link) * rgamma(n, 4, 4)
d[sapply(d, is.double)] <- round(d[sapply(d, is.double)], 4)

families <- list(gaussian = gaussian, binomial = binomial, poisson = poisson,
                 negative_binomial = nb, gamma = Gamma)
case <- function(formula, family = "gaussian", link = "identity", weights = NULL) {
  theirs <- gsub(", period=24", "", formula)
  theirs <- gsub("(s\\([xz])([,)])", "\\1, bs='cr'\\2", theirs)
  d$prior <- if (is.null(weights)) 1 else d[[weights]]
  fit <- gam(as.formula(theirs), do.call(families[[family]], list(link = link)), d,
             weights = prior, method = "REML", knots = list(hour = c(0, 24)),
             control = list(newton = list(conv.tol = 1e-9)))
  new <- transform(d[1:12, ], x = c(-0.2, 1.3, x[-(1:2)]), hour = hour + 24 * (1:12 %% 3 - 1))
  at <- predict(fit, new, se.fit = TRUE)
  table <- summary(fit)
  list(formula = formula, family = family, link = link, weights = weights,
       edf = I(table$edf), pvalue = I(table$s.pv), scale = fit$sig2, deviance = deviance(fit),
       params = I(unname(table$p.coeff)), theta = if (family == "negative_binomial") fit$family$getTheta(TRUE),
       at = as.vector(at$fit), at_se = as.vector(at$se.fit))
}
cases <- list(
  case('y ~ s(x) + s(z, k=6) + s(hour, bs="cc", period=24) + g'),
  case('y ~ g + s(x, by=g) + s(id, bs="re")', weights = "w"),
  case('y ~ s(x, by=g) + s(z)'),
  case('y ~ s(x) + s(x, by=u)'),
  case('y ~ te(x, z) + u'),
  case('y ~ te(hour, x, bs=c("cc", "cr"), period=24, k=c(5, 6))'),
  case('y ~ s(x) + s(id, bs="re") + s(id, bs="re", by=x)'),
  case('yes ~ s(x) + s(hour, bs="cc", period=24) + s(id, bs="re")', "binomial", "logit"),
  case('yes ~ s(x) + s(z) + g', "binomial", "probit"),
  case('yes ~ g + s(x, by=g)', "binomial", "cloglog"),
  case('count ~ te(x, z) + s(id, bs="re") + offset(log(w))', "poisson", "log"),
  case('spread ~ s(x) + s(hour, bs="cc", period=24)', "negative_binomial", "log"),
  case('size ~ s(x) + s(z) + s(id, bs="re")', "gamma", "log", "w"),
  case('size ~ s(x) + g', "gamma", "inverse")
)
jsonlite::write_json(list(rows = d, cases = cases), "smooths.json", dataframe = "columns",
                     auto_unbox = TRUE, digits = 9, null = "null")
