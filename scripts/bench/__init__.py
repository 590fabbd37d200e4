"""The benchmark: cases, the libraries that run them, timing and reports."""
