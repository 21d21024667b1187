"""Python runs this at start-up in a child of a run, which has this folder first on its PYTHONPATH.

It may be any Python, with or without killcord, so it assumes as little as it can.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_CLIENTS = ("httpx", "httpx2", "botocore", "aiohttp")


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _guard() -> None:
    if not os.environ.get("KILLCORD_RUN"):
        return
    if find_spec("killcord"):
        from killcord._runs.proxying import hide_added_variables
        from killcord.services import install

        hide_added_variables()
        install()
    elif any(find_spec(name) for name in _CLIENTS):
        guarded = "calls through a base URL variable" if os.environ.get("KILLCORD_PROXY") else "spans"
        sys.stderr.write("killcord is not installed for " + sys.executable + ", so only its " + guarded + " count.\n")


try:
    _run_the_one_that_this_hides()
finally:
    _guard()
