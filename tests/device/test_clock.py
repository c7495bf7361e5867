import os
import signal
import subprocess
import sys
import time

from mobile_llm.device import clock

FROZEN = """
import sys, time
from mobile_llm.device.clock import running_time
began, wall = running_time(), time.monotonic()
print(flush=True)
sys.stdin.readline()
print(running_time() - began, time.monotonic() - wall)
"""


def test_the_clock_stands_still_in_a_stopped_process():
    with subprocess.Popen([sys.executable, "-c", FROZEN], stdin=-1, stdout=-1, text=True) as process:
        process.stdout.readline()
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(1.2)
        os.kill(process.pid, signal.SIGCONT)
        ran, passed = map(float, process.communicate("\n")[0].split())
    assert passed - ran > 0.9


def test_waiting_counts_and_so_does_a_call_that_holds_the_gil():
    began = clock.running_time()
    time.sleep(0.5)
    assert clock.running_time() - began > 0.1
    began, worked = clock.running_time(), time.thread_time()
    sum(range(30_000_000))
    assert clock.running_time() - began > 0.8 * (time.thread_time() - worked)


def test_the_heartbeat_slows_when_nobody_reads_the_clock():
    idle = clock._Clock()
    idle.read()
    with idle.lock:
        idle.asked -= 3600
    while idle.beat < 300:
        time.sleep(0.01)
    idle.read()
    assert idle.beat < 1


def test_timeouts_add_up_to_the_limit_and_end_with_a_last_look():
    began, waits = clock.running_time(), []
    for timeout in clock.timeouts(0.3):
        waits.append(timeout)
        time.sleep(timeout)
    assert clock.running_time() - began >= 0.3 and waits[-1] == 0 and max(waits) <= clock.SLICE
