"""Presentation of fitted models: summaries, model comparisons, diagnostic reports and plots.

The top-level modules build `Report` objects, `plots` builds `Chart` objects, and `render` converts
both to output formats.
"""
