# Writes lm_glmnet_loess.json to the working directory.
# Usage: Rscript lm_glmnet_loess.R DATA_DIRECTORY
# DATA_DIRECTORY contains Advertising.csv, Credit.csv and diabetes.csv.
library(splines)

arguments <- commandArgs(trailingOnly = TRUE)
if (length(arguments) != 1 || !dir.exists(arguments)) {
  stop("Expected one argument, an existing directory: Rscript lm_glmnet_loess.R DATA_DIRECTORY")
}
data_directory <- arguments[[1]]

# Per-row results are recorded for these rows only.
FIRST_ROWS <- 1:5

# Data ----

# Returns the rows of a CSV file or of "package::name" that are complete in the variables of
# `formula`. As in data read from CSV, factors are unordered, with levels sorted by code point.
load_dataset <- function(name, formula) {
  if (endsWith(name, ".csv")) {
    data <- read.csv(file.path(data_directory, name), check.names = FALSE)
    data <- data[nzchar(names(data))] # Drops the unnamed index column.
  } else {
    parts <- strsplit(name, "::", fixed = TRUE)[[1]]
    datasets <- new.env()
    utils::data(list = parts[2], package = parts[1], envir = datasets)
    data <- datasets[[parts[2]]]
  }
  data[] <- lapply(data, function(column) {
    if (is.numeric(column)) {
      return(column)
    }
    labels <- as.character(column)
    factor(labels, levels = sort(unique(labels), method = "radix"))
  })
  variables <- all.vars(terms(formula, data = data))
  data[complete.cases(data[variables]), ]
}

# Returns the design matrix without its intercept column, and the response.
build_design <- function(formula, data) {
  frame <- model.frame(formula, data)
  list(x = model.matrix(formula, frame)[, -1, drop = FALSE], y = model.response(frame))
}

drop_nulls <- function(values) Filter(Negate(is.null), values)

compute_standard_errors <- function(covariance) sqrt(diag(covariance))

# One function for each kind. I() marks a vector that is a JSON array even at length 1. ----

compute_ols <- function(formula, data, weights = NULL, cluster = NULL) {
  fit <- do.call(lm, list(formula, data, weights = if (!is.null(weights)) data[[weights]]))
  anova_table <- head(anova(fit), -1) # The last row is the residual.
  confidence <- predict(fit, interval = "confidence")[FIRST_ROWS, ]
  has_intercept <- attr(terms(fit), "intercept") == 1
  has_gvif <- has_intercept && nrow(anova_table) > 1 && !anyNA(coef(fit))
  drop_nulls(list(
    r_names = names(coef(fit)),
    params = coef(fit),
    bse = compute_standard_errors(vcov(fit)),
    nobs = nobs(fit),
    df_resid = df.residual(fit),
    ssr = deviance(fit),
    llf = as.numeric(logLik(fit)),
    # sandwich omits aliased columns; indexing by name restores them as NA.
    bse_hc3 = compute_standard_errors(sandwich::vcovHC(fit, type = "HC3"))[names(coef(fit))],
    anova_terms = I(rownames(anova_table)),
    anova_sum_sq = I(anova_table[["Sum Sq"]]),
    leverage = hatvalues(fit)[FIRST_ROWS],
    cooks_d = cooks.distance(fit)[FIRST_ROWS],
    studentized = rstudent(fit)[FIRST_ROWS],
    confidence = list(
      fit = confidence[, "fit"], lower = confidence[, "lwr"], upper = confidence[, "upr"]
    ),
    rsquared = if (has_intercept && is.null(fit$offset)) summary(fit)$r.squared,
    # vif returns a vector, or a matrix whose first column is the GVIF.
    gvif = if (has_gvif) as.matrix(suppressMessages(car::vif(fit)))[, 1],
    bse_cluster = if (!is.null(cluster)) {
      compute_standard_errors(sandwich::vcovCL(fit, cluster = data[[cluster]], type = "HC1"))
    }
  ))
}

# Returns one row of coefficients, intercept first, for each value of lambda.
fit_glmnet <- function(design, lambda, ...) {
  control <- list(thresh = 1e-26, maxit = 1e8)
  fit <- glmnet::glmnet(design$x, design$y, lambda = lambda, control = control, ...)
  t(as.matrix(coef(fit)))
}

# Returns one row of coefficients, intercept first, for each L1 arc length of the forward stagewise
# path. Arc length is measured with the predictors and the response scaled to unit variance.
fit_stagewise <- function(design, arc_lengths) {
  path <- coef(lars::lars(design$x, design$y, type = "forward.stagewise"))
  scales <- apply(design$x, 2, sd) / sd(design$y)
  breakpoints <- c(0, cumsum(abs(diff(path)) %*% scales))
  slopes <- apply(path, 2, function(column) approx(breakpoints, column, arc_lengths)$y)
  cbind(mean(design$y) - slopes %*% colMeans(design$x), slopes)
}

compute_shrinkage <- function(formula, data, alphas) {
  design <- build_design(formula, data)
  arc_lengths <- c(0.5, 1, 1.5)
  # glmnet divides the ridge penalty by the population standard deviation of the response.
  response_scale <- sqrt(mean((design$y - mean(design$y))^2))
  cross_validation <- glmnet::cv.glmnet(
    design$x, design$y,
    lambda = max(alphas) * 10^seq(0, -3, by = -0.1),
    foldid = rep_len(1:5, nrow(data)),
    control = list(thresh = 1e-16, maxit = 1e8)
  )
  list(
    r_names = c("(Intercept)", colnames(design$x)),
    nobs = nrow(data),
    lasso = fit_glmnet(design, alphas),
    ridge = fit_glmnet(design, alphas * response_scale, alpha = 0),
    stagewise_arc_lengths = arc_lengths,
    stagewise = fit_stagewise(design, arc_lengths),
    lasso_cv = with(
      cross_validation,
      list(alphas = lambda, mse = cvm, se = cvsd, min = lambda.min, one_se = lambda.1se)
    )
  )
}

compute_local <- function(formula, data, bandwidth, spans) {
  design <- build_design(formula, data)
  # The factor 1.01 moves the evaluation points off the observed values.
  points <- 1.01 * apply(design$x, 2, quantile, c(0.1, 0.3, 0.5, 0.7, 0.9))
  at <- as.data.frame(points)
  # Local linear regression with a Gaussian kernel: the intercept of a fit centered on the point.
  predict_gaussian <- function(point) {
    centered <- sweep(design$x, 2, point)
    weights <- exp(-rowSums(sweep(centered, 2, bandwidth, "/")^2) / 2)
    coef(lm.wfit(cbind(1, centered), design$y, weights))[[1]]
  }
  predict_loess <- function(span, degree) {
    fit <- loess(formula, data, span = span, degree = degree, surface = "direct")
    list(span = span, degree = degree, fit = predict(fit, at))
  }
  settings <- expand.grid(span = spans, degree = 1:2)
  list(
    at = as.list(at),
    gaussian = apply(points, 1, predict_gaussian),
    loess = Map(predict_loess, settings$span, settings$degree)
  )
}

compute_means <- function(formula, data, of, by = NULL) {
  grid <- emmeans::emmeans(lm(formula, data), of, by = by, data = data)
  means <- summary(grid)
  differences <- summary(pairs(grid, reverse = TRUE), infer = TRUE)
  list(
    levels = as.character(means[[of]]),
    mean = means$emmean,
    se = means$SE,
    pairs = with(differences, list(
      names = as.character(contrast), difference = estimate, se = SE,
      pvalue = p.value, lower = lower.CL, upper = upper.CL
    ))
  )
}

# Rewrites lag(), diff() and interacted fixed effects (a:b) in the syntax of fixest.
translate_to_fixest <- function(formula) {
  translated <- do.call(substitute, list(formula, list(lag = quote(l), diff = quote(d))))
  effects <- translated[[3]][[3]]
  translated[[3]][[3]] <- do.call(substitute, list(effects, list(`:` = quote(`^`))))
  as.formula(translated)
}

compute_panel <- function(formula, data, cluster, weights = NULL, panel = NULL, time = NULL) {
  fit <- do.call(fixest::feols, drop_nulls(list(
    translate_to_fixest(formula), data,
    weights = if (!is.null(weights)) data[[weights]],
    panel.id = c(panel, time), fixef.tol = 1e-10, notes = FALSE
  )))
  classical <- summary(fit, vcov = "iid", ssc = fixest::ssc(K.exact = TRUE))
  clustered <- summary(fit, cluster = reformulate(cluster))
  list(
    r_names = names(coef(fit)),
    aliased = I(as.character(fit$collin.var)),
    params = coef(fit),
    nobs = nobs(fit),
    bse = as.numeric(fixest::se(classical)),
    bse_cluster = as.numeric(fixest::se(clustered)),
    pvalues_cluster = as.numeric(fixest::pvalue(clustered)),
    rsquared = fixest::r2(fit, "r2"),
    rsquared_within = fixest::r2(fit, "wr2")
  )
}

compute_generalised <- function(formula, data, family, link = NULL, alphas = NULL) {
  control <- glm.control(epsilon = 1e-14, maxit = 100)
  fit <- switch(family,
    binomial = glm(formula, binomial(link %||% "logit"), data, control = control),
    poisson = glm(formula, poisson(link %||% "log"), data, control = control),
    gamma = glm(formula, Gamma(link %||% "log"), data, control = control),
    negative_binomial = MASS::glm.nb(formula, data, control = control)
  )
  drop_nulls(list(
    r_names = names(coef(fit)),
    params = coef(fit),
    bse = compute_standard_errors(vcov(fit)),
    nobs = nobs(fit),
    bse_hc0 = compute_standard_errors(sandwich::vcovHC(fit, type = "HC0")),
    deviance = deviance(fit),
    null_deviance = fit$null.deviance,
    fitted = fitted(fit)[FIRST_ROWS],
    # The gamma log-likelihood depends on the choice of dispersion estimator.
    llf = if (family != "gamma") as.numeric(logLik(fit)),
    theta = fit[["theta"]],
    lasso = if (!is.null(alphas)) fit_glmnet(build_design(formula, data), alphas, family = family)
  ))
}

compute_subsets <- function(formula, data) {
  # do.call stores the data in the call, which step evaluates again.
  full_fit <- do.call(lm, list(formula, data))
  summarize_selection <- function(fit) list(terms = labels(terms(fit)), ssr = deviance(fit))
  backward <- step(full_fit, direction = "backward", trace = 0)
  forward <- step(
    update(full_fit, . ~ 1), stats::formula(full_fit),
    direction = "forward", k = log(nrow(data)), trace = 0
  )
  # leaps selects columns, so it applies only where each term is one column.
  term_count <- length(labels(terms(full_fit)))
  has_one_column_per_term <- length(coef(full_fit)) == term_count + 1
  drop_nulls(list(
    backward_aic = summarize_selection(backward),
    forward_bic = summarize_selection(forward),
    best_ssr = if (has_one_column_per_term) {
      summary(leaps::regsubsets(formula, data, nvmax = term_count))$rss
    }
  ))
}

compute_quantiles <- function(formula, data, quantile) {
  estimates <- coef(summary(quantreg::rq(formula, quantile, data), se = "nid"))
  list(params = estimates[, "Value"], bse = estimates[, "Std. Error"])
}

compute_additive <- function(formula, data, family = "gaussian") {
  # The default basis of s() is a cubic regression spline in formulareg, a thin plate in mgcv.
  formula <- as.formula(gsub("\\b(s\\([^)]*)\\)", "\\1, bs = 'cr')", deparse1(formula)))
  control <- list(newton = list(conv.tol = 1e-8))
  fit <- mgcv::gam(formula, family, data, method = "REML", control = control)
  prediction <- predict(fit, data[FIRST_ROWS, ], se.fit = TRUE)
  list(
    nobs = nobs(fit),
    edf = I(summary(fit)$edf),
    scale = fit$sig2,
    deviance = deviance(fit),
    link = as.numeric(prediction$fit),
    link_se = as.numeric(prediction$se.fit)
  )
}

# Calls compute_<kind> with the options in `...`, and returns the inputs with the expected values.
compute_case <- function(kind, data, formula, ...) {
  compute_expected <- match.fun(paste0("compute_", kind))
  model_formula <- as.formula(formula)
  expected <- compute_expected(model_formula, load_dataset(data, model_formula), ...)
  list(kind = kind, data = data, formula = formula, ..., expect = expected)
}

# Cases ----

cases <- list(
  compute_case("ols", "Advertising.csv", "sales ~ TV + radio + newspaper"),
  compute_case("ols", "Advertising.csv", "sales ~ TV * radio + poly(TV, 3)"),
  compute_case("ols", "Advertising.csv", "log(sales) ~ poly(TV, radio, degree = 2)"),
  compute_case(
    "ols", "Credit.csv",
    "Balance ~ Income + Limit + Rating + Cards + Age + Education + Gender + Student + Married"
  ),
  compute_case(
    "ols", "Credit.csv", "Balance ~ Income * Student + poly(Limit, 3) + C(Ethnicity)",
    weights = "Cards", cluster = "Education"
  ),
  compute_case("ols", "ISLR::Carseats", "Sales ~ . + Income:Advertising + Price:Age"),
  compute_case("ols", "ISLR::Carseats", "Sales ~ (Price + ShelveLoc + US)^2"),
  compute_case("ols", "ISLR::Carseats", "Sales ~ 0 + ShelveLoc/Price"),
  compute_case("ols", "ISLR::Wage", "wage ~ ns(age, df = 4) + bs(year, df = 4) + education"),
  compute_case(
    "ols", "ISLR::Wage", "wage ~ cut(age, c(0, 30, 50, 100)) + I(year > 2005) + offset(age / 10)"
  ),
  compute_case("ols", "ISLR::Hitters", "log(Salary) ~ scale(Hits) + I(Years^2) + Years + Division"),
  compute_case("shrinkage", "diabetes.csv", "y ~ .", alphas = c(10, 1, 0.1)),
  compute_case("shrinkage", "ISLR::Hitters", "Salary ~ .", alphas = c(50, 5, 0.5)),
  compute_case("local", "MASS::mcycle", "accel ~ times", bandwidth = I(2), spans = c(0.3, 0.75)),
  compute_case("local", "lattice::ethanol", "NOx ~ C + E", bandwidth = c(4, 0.06), spans = I(0.5)),
  compute_case(
    "means", "datasets::ToothGrowth", "len ~ supp * factor(dose)",
    of = "dose", by = "supp"
  ),
  compute_case(
    "means", "ISLR::Carseats", "Sales ~ ShelveLoc * US + Price + I(Age^2)",
    of = "ShelveLoc"
  ),
  compute_case(
    "panel", "AER::Fatalities", "I(1e4 * fatal / pop) ~ beertax + unemp | state + year",
    cluster = I("state")
  ),
  compute_case(
    "panel", "wooldridge::wagepan", "lwage ~ educ + union + married + I(exper^2) | nr + year",
    cluster = c("nr", "year")
  ),
  compute_case(
    "panel", "plm::EmplUK", "log(emp) ~ lag(log(wage)) + diff(log(capital)) | firm + sector:year",
    cluster = I("firm"), weights = "output", panel = "firm", time = "year"
  ),
  compute_case(
    "generalised", "ISLR::Default", "default ~ balance + income + student",
    family = "binomial", alphas = c(0.01, 0.001)
  ),
  compute_case(
    "generalised", "datasets::esoph", "cbind(ncases, ncontrols) ~ agegp + alcgp",
    family = "binomial", link = "probit"
  ),
  compute_case(
    "generalised", "MASS::Insurance",
    "Claims ~ factor(District) + Group + Age + offset(log(Holders))",
    family = "poisson"
  ),
  compute_case(
    "generalised", "MASS::quine", "Days ~ Eth + Sex * Age + Lrn",
    family = "negative_binomial"
  ),
  compute_case(
    "generalised", "datasets::trees", "Volume ~ log(Girth) + log(Height)",
    family = "gamma"
  ),
  compute_case("subsets", "ISLR::Hitters", "Salary ~ ."),
  compute_case(
    "subsets", "ISLR::Carseats", "Sales ~ (Price + ShelveLoc + Income + Advertising + Age + US)^2"
  ),
  compute_case("quantiles", "Advertising.csv", "sales ~ TV + radio", quantile = 0.75),
  compute_case("additive", "MASS::mcycle", "accel ~ s(times, k = 20)"),
  compute_case("additive", "ISLR::Wage", "wage ~ s(age) + s(year, k = 5) + education"),
  compute_case(
    "additive", "ISLR::Wage", "health_ins ~ s(age) + s(logwage) + jobclass",
    family = "binomial"
  )
)

# One case per line.
lines <- vapply(cases, jsonlite::toJSON, "", digits = NA, auto_unbox = TRUE, na = "null")
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), "lm_glmnet_loess.json")
