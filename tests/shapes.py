"""A shape and axes for every way in which the planner can lay out work."""

LAYOUTS = {
    "rows": ((37, 100), 1),
    "short rows": ((301, 3), 1),
    "long rows": ((3, 5003), 1),
    "one output": ((300_007,), None),
    "few outputs": ((3, 100_003), 1),
    "columns": ((70, 125), 0),
    "wide columns": ((40, 2500), 0),
    "tall columns": ((5003, 64), 0),
    "narrow columns": ((50, 19), 0),
    "folded columns": ((30_011, 3), 0),
    "middle axis": ((5, 21, 130), 1),
    "planes": ((41, 9, 7, 7), (0, 2, 3)),
    "few planes": ((23, 3, 67, 61), (0, 2, 3)),
    "tiny planes": ((200, 24, 5), (0, 2)),
    "alternating": ((3, 2, 3, 4, 2, 3, 2, 5, 4), (0, 2, 4, 6, 8)),
    "nothing reduced": ((5, 7), ()),
}
