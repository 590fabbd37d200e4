"""The entries of an exported library. Cython compiles them with the planner, without Python."""
