"""Fitted models: the pipeline that builds a `Fit`, and its predictions, scores and statistics."""
