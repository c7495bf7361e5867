"""A program: for each line of input, print Android's thermal status and headroom as a line of JSON.

It is a process of its own because libandroid's dependencies can clash with Termux's libraries of the same names.
Arguments: the library's path, and the seconds that a call may take.
"""

import ctypes
import json
import select
import signal
import sys

IDLE_SECONDS = 60  # Android allows all apps together only 32 child processes


def serve(path: str, timeout: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, timeout)  # unhandled, so it ends the process even inside a hung call
    library = ctypes.CDLL(path)
    library.AThermal_acquireManager.restype = ctypes.c_void_p
    manager = ctypes.c_void_p(library.AThermal_acquireManager())
    if not manager:
        raise OSError("Android's thermal service is not there")
    get_headroom = getattr(library, "AThermal_getThermalHeadroom", None)  # from Android 12
    if get_headroom:
        get_headroom.restype = ctypes.c_float
    while True:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not select.select([sys.stdin], [], [], IDLE_SECONDS)[0] or not sys.stdin.readline():
            return
        signal.setitimer(signal.ITIMER_REAL, timeout)
        status = library.AThermal_getCurrentThermalStatus(manager)
        headroom = get_headroom(manager, 0) if get_headroom else None  # 0 seconds ahead
        print(json.dumps({"status": status, "headroom": headroom}), flush=True)


if __name__ == "__main__":
    try:
        serve(sys.argv[1], float(sys.argv[2]))
    except (OSError, AttributeError) as error:
        print(json.dumps({"error": str(error)}), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdin.readline()  # the question that this answers
