from .front.entries import (
    connect as connect,
    divert as divert,
    run as run,
    run_keywords as run_keywords,
    run_plain as run_plain,
    run_stage as run_stage,
)
from .front.inspection import line_up as line_up, plan_of as plan_of, stage_of as stage_of
from .front.library import Library as Library, load_with as load_with, use as use
from .front.packing import (
    packed_contents as packed_contents,
    packed_function as packed_function,
    packed_routine as packed_routine,
)
from .front.reading import Tensors as Tensors, read_tensors_with as read_tensors_with
from .front.redirects import redirect as redirect
