"""Changing trained weights one layer at a time, so that the outputs on some data change least."""
