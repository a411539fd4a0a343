"""Classical, heteroscedasticity-consistent, clustered and HAC covariance estimators.

`sandwich` has a class for each estimator, and the table from `cov_type` to them. They see a model
only through the protocol in `scores`, which `linearized_scores` implements for least squares and
GLMs. `linearized_solution` holds a fit with its covariance. Variances that the residuals cannot
estimate are detected in `degenerate_directions` and reported as NaN.
"""
