"""Child processes that do not outlive the run."""

import os
import threading
import time

import psutil


def exit_with_parent(pid: int | None = None) -> None:
    """End this process when another one ends, even by SIGKILL. By default that is its parent."""

    def watch() -> None:
        try:
            parent = psutil.Process(watched)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    watched = pid or os.getppid()
    threading.Thread(target=watch, daemon=True).start()
