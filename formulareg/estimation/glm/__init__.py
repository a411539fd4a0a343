"""Maximum likelihood estimation of generalized linear models. The driver is in `irls`."""
