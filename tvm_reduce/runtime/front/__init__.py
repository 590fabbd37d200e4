"""From Python objects to the planner and back. Cython compiles these files with it."""
