"""The command line. Each command is a thin call of a public function, which it imports when it runs."""

import io
import os
import sys


def main() -> None:
    # Starting a pool of BLAS threads takes longer than any product that flopcast computes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    from flopcast.cli.commands import flopcast

    flopcast(prog_name="flopcast")
