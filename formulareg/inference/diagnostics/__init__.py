"""Checks of model assumptions, and measures of influence and multicollinearity."""
