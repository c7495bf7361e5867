"""A photo from the phone's back camera, through Termux:API."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from mobile_llm.device.child import Child, ChildFailed, shell
from mobile_llm.errors import MobileLLMError

COMMAND = "termux-camera-photo"
SCRIPT = f'{COMMAND} -c 0 "$1" >/dev/null 2>&1 </dev/null; echo'
TIMEOUT = 30.0  # without its app the command waits for ever
SETUP = "Install the Termux:API app and `pkg install termux-api`, and allow that app the camera."


def take_photo() -> bytes:
    if not shutil.which(COMMAND):
        raise MobileLLMError(f"There is no {COMMAND} here. {SETUP}")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Child()) as child:
        path = Path(folder, "photo.jpg")
        try:
            child.start(shell(SCRIPT, str(path)))
            child.read_until(b"\n", TIMEOUT)
        except ChildFailed as error:
            raise MobileLLMError(f"{COMMAND} {error}. {SETUP}") from None
        if not (path.exists() and path.stat().st_size):
            raise MobileLLMError(f"The camera gave no photo. {SETUP}")
        return path.read_bytes()
