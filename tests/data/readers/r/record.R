# Write trial.rds and workspace.RData for ../test_statistical_packages.py.
# Run with this directory as the working directory.
trial <- data.frame(
  dose = factor(c("high", "low", "NA"), c("low", "NA", "high")),
  weight = c(1.5, 2, NA),
  count = c(1L, 2L, NA),
  cured = c(TRUE, FALSE, NA),
  town = c("Z\u00fcrich", "None", NA),
  day = as.Date(c("2024-01-31", "1960-02-01", NA)),
  time = as.POSIXct(c("2024-01-31 12:00", "2024-07-01 00:00", NA), tz = "Europe/Oslo"),
  row.names = c("ann", "bo", "cy")
)
line <- data.frame(x = 0:3, y = c(1, 3, 5, 7))
alpha <- 0.05
saveRDS(trial, "trial.rds")
save(trial, line, alpha, file = "workspace.RData", compress = "xz")
