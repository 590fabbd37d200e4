"""The call path. Its files are compiled as one unit, so that they call each other directly."""

include "planner/all.pxi"
include "front/reading.py"
include "front/library.py"
include "front/results.py"
include "front/entries.py"
include "front/inspection.py"
