"""Checks the properties on one seed after another, on large shapes and the real limits too."""

import argparse
import faulthandler
import multiprocessing
import random
import signal
import sys
import time
import traceback

from cases import QUICK_SEEDS
from properties import case_of, check_seed, describe

SEEDS_PER_PROCESS = 2000
"""Kernels stay loaded, and a process can map only so many files."""


def serve(connection):
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    while True:
        seed = connection.recv()
        try:
            check_seed(seed)
        except Exception:
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


class Checker:
    """Runs seeds in another process, so that a crash or a hang is a failure like any other."""

    def __init__(self, patience):
        self.patience, self.process = patience, None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def failure(self, seed):
        """What went wrong, or None."""
        if not self.process:
            self._start()
        try:
            self.connection.send(seed)
            if self.connection.poll(self.patience):
                return self.connection.recv()
            cause = f"No answer in {self.patience:g} seconds."
        except EOFError, ConnectionError:
            self.process.join()
            code = self.process.exitcode
            cause = f"The process died: {signal.strsignal(-code) if code < 0 else code}."
        self.stop()
        return f"{cause}\n{describe(case_of(seed))}\n"


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="0 runs one seed (default: 15)")
    parser.add_argument("--seed", type=int, help="the first seed (default: a random one)")
    parser.add_argument(
        "--patience", type=float, default=300, help="seconds until a case has hung (default: 300)"
    )
    options = parser.parse_args()
    first = random.randrange(QUICK_SEEDS, 10**9) if options.seed is None else options.seed
    print(f"Starting at seed {first}.", flush=True)
    deadline, checker = time.monotonic() + 60 * options.minutes, Checker(options.patience)
    done, failed = 0, []
    try:
        while not done or time.monotonic() < deadline:
            if failure := checker.failure(first + done):
                failed.append(first + done)
                print(f"Seed {first + done} failed.\n{failure}", flush=True)
            done += 1
            if done % SEEDS_PER_PROCESS == 0:
                checker.stop()
    except KeyboardInterrupt:
        print(f"Interrupted in seed {first + done}.")
    finally:
        checker.stop()
    print(f"Seeds checked: {done}. Failed: {', '.join(map(str, failed)) or 'none'}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
