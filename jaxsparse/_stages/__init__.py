"""The links of an Optax chain, each with its state beside it."""
