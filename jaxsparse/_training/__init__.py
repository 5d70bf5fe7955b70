"""Training with products that skip the pruned weights."""
