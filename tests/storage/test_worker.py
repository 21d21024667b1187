import os
import signal
import subprocess
import sys

import psutil

from killcord.storage import worker
from killcord.storage.worker import WorkerProcess
from tests.support import eventually


def test_work_is_done_here_when_the_process_dies_and_then_in_a_new_one(monkeypatch):
    helper = WorkerProcess()
    first = helper.call(os.getpid)
    os.kill(first, signal.SIGKILL)
    assert helper.call(os.getpid) == os.getpid() != first
    second = helper.call(os.getpid)
    assert second not in (first, os.getpid())
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0)
    helper.stop_if_idle()
    assert not psutil.pid_exists(second)


def test_the_process_does_not_outlive_a_parent_that_dies():
    code = (
        f"import os, {worker.__name__} as w; h = w.WorkerProcess(); print(h.call(os.getpid), flush=True); os._exit(1)"
    )
    pid = int(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout)
    eventually(lambda: all(p.info["status"] == "zombie" for p in psutil.process_iter(["status"]) if p.pid == pid))
