# Writes means.json: emmeans on unbalanced, weighted and empty-cell designs. Run it in this folder.
library(emmeans)
d <- read.csv(text = paste(system("python idioms.py", intern = TRUE), collapse = "\n"), na.strings = "")
d$b <- as.numeric(d$full > 6)
case <- function(formula, of, by = NULL, at = list(), adjust = "tukey", weights = NULL, subset = NULL, hc = FALSE) {
  rows <- na.omit(d[unique(c(all.vars(as.formula(formula)), "w", "k", "h"))])
  if (!is.null(subset)) rows <- rows[eval(parse(text = subset), rows), ]
  fit <- if (is.null(weights)) lm(as.formula(formula), rows) else lm(as.formula(formula), rows, weights = w)
  grid <- emmeans(fit, of, by = by, at = at, data = rows, nesting = NULL, vcov. = if (hc) sandwich::vcovHC(fit) else vcov(fit, complete = FALSE))
  means <- as.data.frame(grid)
  pairs <- as.data.frame(summary(pairs(grid, reverse = TRUE), adjust = adjust, infer = TRUE))
  list(
    formula = formula, of = of, by = by, at = at, adjust = adjust, weights = weights, subset = subset, hc = hc,
    means = unname(as.matrix(means[c("emmean", "SE", "lower.CL", "upper.CL")])),
    pairs = unname(as.matrix(pairs[c("estimate", "SE", "t.ratio", "p.value", "lower.CL", "upper.CL")]))
  )
}
empty <- "!(k == 2 & h == 'u')"
cases <- list(
  case("y ~ g * h + x", "g"),
  case("y ~ g * h * factor(k) + poly(x, 2)", "k", by = c("h", "g")),
  case("y ~ g * x + b * h + log(z)", "g", weights = "w", adjust = "holm"),
  case("y ~ g * x + h", "g", by = "x", at = list(x = c(2, 8)), adjust = "bonferroni", hc = TRUE),
  case("y ~ g * I(x^2) + h", "g", at = list(x = c(2, 8), h = "v"), adjust = "none"),
  case("y ~ 0 + g + x + offset(log(w))", "x", at = list(x = c(1, 2, 5))),
  case("y ~ g * b", "b"),
  case("y ~ factor(k) * h + x", "k", subset = empty),
  case("y ~ factor(k) * h + x", "k", by = "h", subset = empty),
  case("y ~ factor(k) * h + x", "k", by = "h", subset = empty, adjust = "holm"),
  case("y ~ factor(k) + h + x", "k", subset = empty)
)
writeLines(jsonlite::toJSON(cases, digits = NA, auto_unbox = TRUE, na = "null", null = "null"), "means.json")
