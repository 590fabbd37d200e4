# cython: language_level=3, infer_types=True, cdivision=True, legacy_implicit_noexcept=True
# cython: auto_pickle=False
"""The call path. Its files are compiled as one unit, so that they call each other directly.

The planner never raises, and a check for an exception would link it to Python. So no function
raises by default, and one in front/ that returns a C value must declare its `exceptval`.
"""

include "planner/all.pxi"
include "front/reading.py"
include "front/library.py"
include "front/pages.py"
include "front/results.py"
include "front/entries.py"
include "front/inspection.py"
include "front/packing.py"
include "front/redirects.py"
