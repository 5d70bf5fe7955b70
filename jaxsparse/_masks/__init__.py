"""From a rule to masks: algorithms as data, scores, distributions and ranking."""
