# cython: language_level=3, annotation_typing=False
"""The public functions, compiled. Python's own call of one takes a quarter of a small reduction."""

include "reductions.py"
include "normalizations.py"
include "losses.py"
