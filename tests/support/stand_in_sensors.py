"""Stand-ins for Termux's commands and for sensor sources, and a way to find the processes that they leave."""

import json
import os
import time

import psutil

from mobile_llm.power.readings import Source


def battery_json(**changes):
    """As Termux:API 0.53 prints it."""
    status = {
        "present": True,
        "health": "GOOD",
        "plugged": "UNPLUGGED",
        "status": "DISCHARGING",
        "temperature": 30.5,
        "voltage": 4000,
        "current": -500000,
        "percentage": 80,
    }
    return json.dumps(status | changes, indent=2) + "\n"


class Termux:
    """A folder at the front of PATH. Its `termux-battery-status` runs whatever was last set."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "termux"
        self.folder.mkdir()
        monkeypatch.setenv("PATH", f"{self.folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("STAND_IN_TERMUX", str(self.folder))  # marks every process started from here on

    def command(self, name, script):
        draft = self.folder / "draft"
        draft.write_text(f'#!/bin/sh\necho {name} >> "$STAND_IN_TERMUX/calls"\n{script}\n')
        draft.chmod(0o755)
        draft.replace(self.folder / name)

    def runs(self, script):
        self.command("termux-battery-status", script)

    def reports(self, **changes):
        self.runs(f"cat <<'END'\n{battery_json(**changes)}END")

    def hangs(self):
        """With a child, as the real script has, and deaf to polite signals."""
        self.runs("trap '' TERM HUP INT; sleep 300; exit 1")

    def calls(self):
        log = self.folder / "calls"
        return log.read_text().split() if log.exists() else []

    def processes(self):
        return [
            process.info["name"]
            for process in psutil.process_iter(["environ", "name"])
            if (process.info["environ"] or {}).get("STAND_IN_TERMUX") == str(self.folder)
        ]


class Scripted(Source):
    """Gives `readings`, once `gate` (an Event, if any) is set. An exception is raised instead."""

    name = "scripted"

    def __init__(self, readings, gate=None):
        self.readings, self.gate = readings, gate
        self.reads = 0

    def read(self):
        self.reads += 1
        if self.gate:
            self.gate.wait()
        if isinstance(self.readings, Exception):
            raise self.readings
        return self.readings


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
