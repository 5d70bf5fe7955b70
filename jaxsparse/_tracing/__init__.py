"""One interpreter over a model's program, and what it shows of the weights."""
