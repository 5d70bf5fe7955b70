"""The sparse product and its gradient, with one file for each back end."""
