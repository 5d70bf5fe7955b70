"""What follows the chain: the new weights, and the optimizer's state."""
