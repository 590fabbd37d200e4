"""Lowering, targets and the ways round TVM. Only worker processes import this."""
