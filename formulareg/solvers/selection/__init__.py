"""Model selection over the terms of a formula: stepwise and best subset search."""
