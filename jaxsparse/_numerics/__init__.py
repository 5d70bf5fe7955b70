"""Arrays in, arrays out: top-k, counts, hashing, patterns, mask bits and MX."""
