"""Time indexes: infer their frequency, decode integer dates, and build lagged columns."""
