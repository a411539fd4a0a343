"""Maximum likelihood for several linear predictors: ordinal, multinomial and excess-zero models."""
