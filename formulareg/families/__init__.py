"""Response distributions and link functions of generalized linear models."""
