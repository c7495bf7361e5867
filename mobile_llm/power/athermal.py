"""Android's thermal status and headroom (the NDK's AThermal), through a helper process."""

import json
import os
import sys

from mobile_llm.device.child import Child, ChildFailed
from mobile_llm.power.readings import STATUS_NAMES, Readings, SensorError, Source, within

# By full path: Termux may have a libandroid.so of its own, with no AThermal.
LIBRARY = "/system/lib64/libandroid.so"
HELPER = os.path.join(os.path.dirname(__file__), "athermal_helper.py")


class AThermal(Source):
    name = "Android thermal status"
    advice = "It needs Android 11, and the headroom Android 12."
    max_age = 60.0

    def __init__(self, library: str = LIBRARY, timeout: float = 5.0) -> None:
        self.library, self.timeout = library, timeout
        self.child = Child()
        self.system_first = False

    def present(self) -> bool:
        return os.path.exists(self.library)

    def read(self) -> Readings:
        try:
            return self.ask()
        except (SensorError, ChildFailed):
            self.child.stop()
            self.system_first = not self.system_first  # phones differ in which search order loads the library
        try:
            return self.ask()
        except (SensorError, ChildFailed):
            self.child.stop()
            raise

    def ask(self) -> Readings:
        env = dict(os.environ)
        if self.system_first:
            env.pop("LD_PRELOAD", None)
            env["LD_LIBRARY_PATH"] = f"{os.path.dirname(self.library)}:{sys.base_prefix}/lib"
        self.child.start([sys.executable, "-I", "-S", HELPER, self.library, str(self.timeout)], env)
        self.child.send(b"\n")
        try:
            answer = json.loads(self.child.read_until(b"}\n", self.timeout))
        except ValueError:
            raise SensorError("the helper process gave no answer") from None
        if "error" in answer:
            raise SensorError(answer["error"])
        status = answer["status"] if answer["status"] in range(len(STATUS_NAMES)) else None  # -1 is an error
        # NaN means unsupported. Well past the severe mark with no status at all, one of the two is wrong.
        headroom = within(answer["headroom"], 0.01, 1.05 if status == 0 else 2)
        return Readings(thermal_status=status, headroom=headroom)

    def close(self) -> None:
        self.child.close()
