"""Configs, one-shot pruning, files, inference, reports and plots."""
