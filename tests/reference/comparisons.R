# Writes comparisons.json: back-transformed means and Dunnett's comparisons, from emmeans and mvtnorm.
library(emmeans)
load_data <- function(name) eval(parse(text = name))
fit_model <- function(formula, data, family) {
  formula <- as.formula(formula)
  if (is.null(family)) do.call(lm, list(formula, data)) else do.call(glm, list(formula, family, data, epsilon = 1e-14))
}
select_columns <- function(table, pattern) {
  table <- as.data.frame(table)
  unname(as.matrix(table[grep(pattern, names(table))]))
}
ESTIMATE_COLUMNS <- "^(emmean|response|prob|rate|estimate|ratio|odds.ratio|SE|.*CL|p.value)$"

build_scale_case <- function(formula, data, of, scale, family = NULL) {
  rows <- load_data(data)
  grid <- emmeans(fit_model(formula, rows, family), of, data = rows)
  type <- if (scale == "link") "link" else "response"
  pairs <- summary(pairs(update(grid, type = type), reverse = TRUE), type = type, infer = TRUE)
  list(
    formula = formula, data = data, of = of, scale = scale, family = family,
    means = select_columns(summary(grid, type = type), ESTIMATE_COLUMNS), pairs = select_columns(pairs, ESTIMATE_COLUMNS)
  )
}

# adjust = "mvt" has a fixed absolute tolerance of 1e-3, so its integrals are repeated with 1e-6.
build_dunnett_case <- function(formula, data, of, by = NULL, family = NULL, cov_type = "nonrobust") {
  rows <- load_data(data)
  rows <- na.omit(rows[all.vars(as.formula(formula))])
  fit <- fit_model(formula, rows, family)
  covariance <- if (cov_type == "nonrobust") vcov(fit) else sandwich::vcovHC(fit, cov_type)
  contrasts <- contrast(emmeans(fit, of, by = by, data = rows, vcov. = covariance), "trt.vs.ctrl")
  table <- as.data.frame(summary(contrasts, adjust = "mvt"))
  t <- table$estimate / table$SE
  df <- if (is.finite(table$df[1])) table$df[1] else 0
  pvalue <- critical_value <- t
  for (indices in split(seq_along(t), if (is.null(by)) 1 else table[[by]])) {
    correlation <- cov2cor(vcov(contrasts)[indices, indices])
    compute_sf <- function(q) {
      bounds <- rep(abs(q), length(indices))
      1 - mvtnorm::pmvt(-bounds, bounds, df = df, corr = correlation, seed = 1, algorithm = mvtnorm::GenzBretz(3e6, 1e-6))[1]
    }
    pvalue[indices] <- sapply(t[indices], compute_sf)
    critical_value[indices] <- uniroot(function(q) compute_sf(q) - 0.05, c(2, 3), tol = 1e-6)$root
  }
  stopifnot(abs(pvalue - table$p.value) < 3e-3)
  list(
    formula = formula, data = data, of = of, by = by, family = family, cov_type = cov_type,
    difference = table$estimate, se = table$SE, pvalue = pvalue, critical_value = critical_value
  )
}

responses <- c("log(breaks)", "log2(breaks)", "log10(breaks)", "log1p(breaks)", "log(breaks + 3)", "sqrt(breaks)", "sqrt(breaks + 1)")
cases <- list(
  scales = c(
    lapply(paste(responses, "~ tension + wool"), build_scale_case, "datasets::warpbreaks", "tension", "original"),
    list(
      build_scale_case("breaks ~ tension + wool", "datasets::warpbreaks", "tension", "link", "poisson"),
      build_scale_case("low ~ factor(race) + lwt", "MASS::birthwt", "race", "link", "binomial"),
      build_scale_case("low ~ factor(race) + lwt", "MASS::birthwt", "race", "original", "binomial")
    )
  ),
  dunnett = list(
    build_dunnett_case("weight ~ feed", "datasets::chickwts", "feed"),
    build_dunnett_case("mpg ~ factor(gear) + wt + hp", "datasets::mtcars", "gear"),
    build_dunnett_case("Ozone ~ factor(Month) + Temp + Wind", "datasets::airquality", "Month", cov_type = "HC3"),
    build_dunnett_case("Days ~ Age * Sex + Eth + Lrn", "MASS::quine", "Age", by = "Sex"),
    build_dunnett_case("low ~ factor(race) + lwt + age", "MASS::birthwt", "race", family = "binomial"),
    build_dunnett_case("count ~ spray", "datasets::InsectSprays", "spray", family = "poisson")
  )
)
writeLines(jsonlite::toJSON(cases, digits = NA, auto_unbox = TRUE, null = "null"), "comparisons.json")
