library(splines)
library(car)
library(sandwich)
library(glmnet)

d <- mtcars
new <- data.frame(hp = c(10, 100, 200, 500), carb = c(0, 2, 5, 12), wt = c(1, 2.5, 3.5, 7))

bases <- c(
  "mpg ~ ns(hp, df = 4)", "mpg ~ bs(hp, df = 5)", "mpg ~ bs(hp, knots = c(100, 150), degree = 2)",
  "mpg ~ ns(hp, knots = c(100, 150), Boundary.knots = c(70, 250))", "mpg ~ ns(carb, df = 5)",
  "mpg ~ ns(hp, df = 3, Boundary.knots = c(70, 250))", "mpg ~ 0 + ns(hp, df = 4, intercept = TRUE)",
  "mpg ~ poly(hp, 5):wt", "mpg ~ poly(hp, carb, wt, degree = 2)", "mpg ~ scale(hp, center = FALSE)"
)
codings <- c(
  "mpg ~ C(factor(cyl), contr.sum) * wt", "mpg ~ C(factor(carb), contr.helmert)",
  "mpg ~ C(factor(carb), contr.poly)", "mpg ~ C(factor(cyl), contr.SAS)", "mpg ~ cut(hp, 3)",
  "mpg ~ factor(cyl) / factor(am)", "mpg ~ 0 + wt + factor(cyl) * factor(am)",
  "mpg ~ wt %in% factor(cyl) + hp", "mpg ~ (wt + hp + qsec + drat)^3 - wt:hp",
  "mpg ~ cut(hp, quantile(hp, seq(0, 1, 0.25)), include.lowest = TRUE) + cbind(wt, wt^2 / var(wt))",
  "mpg ~ C(factor(cyl), helmert)", "mpg ~ factor(cyl) * factor(gear)", "mpg ~ I(hp %% 7) + I(-wt^2) + I(hp %/% 50 * 2)"
)
fitted <- function(formula, predicts) {
  fit <- lm(as.formula(formula), d)
  list(formula = formula, params = unname(coef(fit)),
       new = if (predicts) unname(suppressWarnings(predict(fit, new))))
}
table_of <- function(a, rows) list(df = a$Df[rows], sum_sq = a$`Sum Sq`[rows], F = a$F[rows])
crossed <- mpg ~ factor(cyl) * factor(am) + wt * factor(am) + hp
weighted <- lm(mpg ~ wt + hp, d, weights = carb)
smoothed <- function(...) unname(predict(loess(mpg ~ hp + wt, d, surface = "direct", ...), new[2:3, ]))
y <- d$mpg
s <- sqrt(mean((y - mean(y))^2))
x <- as.matrix(d[, -1])
lambda <- 0.4 * (0.5 + 0.5 * s)

answers <- list(
  new = new,
  fits = c(lapply(bases, fitted, TRUE), lapply(codings, fitted, FALSE)),
  type2 = table_of(Anova(lm(crossed, d, weights = carb), type = 2), 1:6),
  robust2 = Anova(lm(mpg ~ wt * factor(cyl), d), white.adjust = "hc3")$F[1:3],
  hac = unname(sqrt(diag(NeweyWest(weighted, lag = 3, prewhite = FALSE)))),
  hc2 = unname(sqrt(diag(vcovHC(weighted, "HC2")))),
  loess_wide = smoothed(span = 2, degree = 1),
  loess_robust = smoothed(span = 0.8, degree = 1, family = "symmetric"),
  loess_weighted = unname(predict(loess(mpg ~ hp + wt, d, weights = carb, surface = "direct"), new[2:3, ])),
  elastic_net = as.numeric(coef(glmnet(x, y, alpha = 0.4 * 0.5 / lambda, lambda = lambda, thresh = 1e-20)))
)
options(contrasts = c("contr.sum", "contr.poly"))
answers$type3 <- table_of(Anova(lm(crossed, d, weights = carb), type = 3), 2:7)
answers$type3_cells <- Anova(lm(mpg ~ 0 + factor(cyl) + factor(am), d), type = 3)$`Sum Sq`
jsonlite::write_json(answers, "mtcars.json", digits = NA, na = "null", null = "null", auto_unbox = TRUE)
