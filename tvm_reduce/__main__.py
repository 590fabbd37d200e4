"""`python -m tvm_reduce` is `tvm-reduce`."""

from .cli import app

app(prog_name="tvm-reduce")
