"""Symbolic values, the programs that they form, and exp and log."""
