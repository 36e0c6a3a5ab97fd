"""Kills a local cluster's processes and removes its directory when the driver exits or is killed.

Usage: python process_reaper.py TEMP_DIRECTORY, with one PID per line on standard input.

Ray's agents would otherwise keep running for a minute after the driver is killed.
"""

import contextlib
import shutil
import sys

import psutil

if __name__ == "__main__":
    processes = []
    for line in sys.stdin:  # reaches EOF when the driver exits
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))  # psutil guards against PID reuse
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
