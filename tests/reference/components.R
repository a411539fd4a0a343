# Writes components.json to the working directory.
# Usage: Rscript components.R
library(pls)

hitters <- na.omit(ISLR::Hitters)
segments <- split(seq_len(nrow(hitters)), (seq_len(nrow(hitters)) - 1) %% 10)

# Returns the results of `fit_components`, which is pcr or plsr, for 5 components, and the
# cross-validated errors for 1 to 19.
compute_case <- function(fit_components) {
  fit <- fit_components(
    Salary ~ ., data = hitters, scale = TRUE, validation = "CV", segments = segments
  )
  list(
    fitted = unname(fitted(fit)[1:5, 1, 5]),
    slopes = unname(drop(coef(fit, ncomp = 5)) / fit$scale),
    explained_x = sum(explvar(fit)[1:5]) / 100,
    explained_y = drop(R2(fit, "train", ncomp = 5, intercept = FALSE)$val),
    cv_mse = unname(drop(fit$validation$PRESS)) / nrow(hitters)
  )
}

cases <- list(pcr = compute_case(pcr), pls = compute_case(plsr))
jsonlite::write_json(cases, "components.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
