"""One schedule per access pattern, and the decisions that each leaves open."""
