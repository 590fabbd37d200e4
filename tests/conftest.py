import os
import subprocess
import sys
import textwrap

import hypothesis
import pytest
import tiers

import tvm_reduce as tr

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run every test, on every op.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        kept = dict.fromkeys(tiers.usual(items))
        config.hook.pytest_deselected(items=[each for each in items if each not in kept])
        items[:] = kept


def pytest_configure(config):
    """The store is kept between runs, unless the caller names one. `--cache-clear` empties it."""
    if "TVM_REDUCE_CACHE" not in os.environ:
        store = config.cache.mkdir("store")
        store.chmod(0o700)
        os.environ["TVM_REDUCE_CACHE"] = str(store)


@pytest.fixture
def python(tmp_path):
    """Run code in a new process, with extra environment variables, and return what it prints."""

    def run(code, **variables):
        source = "import numpy as np\nimport tvm_reduce as tr\n" + textwrap.dedent(code)
        done = subprocess.run(
            [sys.executable, "-c", source],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def store(tmp_path):
    """An empty store, in a place that a shell would trip over."""
    return tmp_path / 'it\'s a "store" $HOME'


@pytest.fixture
def restore_threads():
    before = tr.get_num_threads()
    yield
    tr.set_num_threads(before)
