"""The boundary: from users' arrays and arguments to a plan, and back to a result."""
