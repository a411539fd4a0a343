"""Average marginal effects (`slopes`), estimated marginal `means`, and contrasts (`pairs`)."""
