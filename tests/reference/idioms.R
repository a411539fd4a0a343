# Writes idioms.json: R's answers for formulas on shuffled rows with gaps. Run it in this folder.
library(splines)
d <- read.csv(text = paste(system("python idioms.py", intern = TRUE), collapse = "\n"), na.strings = "")
formulas <- c(
  "y ~ interaction(g, h)",
  "y ~ x + interaction(h, k, sep = '_')",
  "y ~ factor(k, labels = c('low', 'mid', 'high'))",
  "y ~ factor(k, levels = c(3, 1, 2), labels = c('c', 'a', 'b'))",
  "y ~ factor(k, levels = c(1, 2, 3), labels = c('few', 'few', 'many'))",
  "y ~ C(as.factor(k), base = 2)",
  "y ~ as.factor(k) * x",
  "y ~ cut(full, 4, labels = FALSE)",
  "y ~ cut(full, quantile(full))",
  "y ~ cut(full, quantile(full, c(0, 0.3, 1)), include.lowest = TRUE)",
  "y ~ ifelse(x < 3, 'low', ifelse(x < 7, 'mid', 'high'))",
  "y ~ pmax(x, z, 4) + pmin(x, z, full)",
  "y ~ pmax(x, z, na.rm = TRUE)",
  "y ~ I(x - mean(x, na.rm = TRUE))",
  "y ~ ifelse(is.na(x), median(x, na.rm = TRUE), x) + is.na(x)",
  "y ~ ifelse(is.na(z), 0, z) + x",
  "y ~ addNA(g) + x",
  "y ~ I(x > 5 | z > 5) + I(x > 2 & z > 2)",
  "y ~ splines::ns(full, df = 3) + stats::poly(w, 2)"
)
answers <- lapply(formulas, function(formula) {
  fit <- lm(as.formula(formula), d)
  list(formula = formula, nobs = nobs(fit), params = unname(coef(fit)))
})
writeLines(jsonlite::toJSON(answers, digits = NA, auto_unbox = TRUE, na = "null"), "idioms.json")
