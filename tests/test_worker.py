"""The process that builds kernels stays out of its parent's way."""

import os
import shutil
import textwrap

import pytest

X = "x = np.arange(3000.0).reshape(3, 1000)\n"
RESULTS = "print(tr.min(x), tr.max(x))\n"
RIGHT = "0.0 2999.0"


def run(python, store, code, **variables):
    return python(X + textwrap.dedent(code) + RESULTS, TVM_REDUCE_CACHE=store, **variables)


@pytest.fixture
def path_with_cc(tmp_path):
    """A PATH whose `cc` first runs a shell command. Its parent, $PPID, is the worker."""

    def make(command):
        compiler = tmp_path / "bin" / "cc"
        compiler.parent.mkdir()
        compiler.write_text(f'#!/bin/sh\n{command}\nexec {shutil.which("cc")} "$@"\n')
        compiler.chmod(0o700)
        return f"{compiler.parent}:{os.environ['PATH']}"

    return make


def test_a_worker_that_ended_while_idle_is_replaced(python, store, path_with_cc):
    code = """
        import os, signal, socket
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.001)
        tr.min(x)
        worker = int(open("worker").read())
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    """
    path = path_with_cc('echo $PPID > "$HERE/worker"')
    assert run(python, store, code, PATH=path, HERE=store.parent) == RIGHT


def test_a_worker_that_dies_in_a_call_is_reported_and_replaced(python, store, path_with_cc):
    code = """
        import os
        tr.sum(x)
        open("crash", "w").close()
        try: tr.min(x)
        except RuntimeError as error: print(error)
    """
    path = path_with_cc('rm "$HERE/crash" 2> /dev/null && kill -KILL $PPID')
    error, results = run(python, store, code, PATH=path, HERE=store.parent).splitlines()
    assert "ended with status -9" in error and results == RIGHT


def test_what_a_worker_prints_goes_nowhere(python, store, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome!', flush=True)")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert run(python, store, "", PYTHONPATH=path) == f"Welcome!\n{RIGHT}"


def test_signal_handlers_can_call_during_a_build(python, store, path_with_cc):
    """The first three builds send a signal each, so the handlers also interrupt each other."""
    code = """
        import os, signal
        os.environ["CALLER"] = str(os.getpid())
        waiting, results = [tr.min, tr.sum, tr.max], []
        signal.signal(signal.SIGUSR1, lambda *_: waiting and results.append(waiting.pop()(x)))
        print(tr.min(x), *sorted(results))
    """
    path = path_with_cc("kill -USR1 $CALLER")
    assert run(python, store, code, PATH=path) == f"0.0 0.0 2999.0 4498500.0\n{RIGHT}"
    assert run(python, store, "", PATH="") == RIGHT


def test_an_interrupted_build_leaves_no_answer_for_the_next(python, store, path_with_cc):
    code = """
        import os, signal
        os.environ["CALLER"] = str(os.getpid())
        def interrupt(*_):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            raise TimeoutError
        signal.signal(signal.SIGUSR1, interrupt)
        try: tr.max(x)
        except TimeoutError: print("interrupted")
    """
    path = path_with_cc("kill -USR1 $CALLER")
    assert run(python, store, code, PATH=path) == f"interrupted\n{RIGHT}"
