"""The same as `tvm-reduce tune`."""

import typer

from tvm_reduce.cli import tune

if __name__ == "__main__":
    typer.run(tune)
