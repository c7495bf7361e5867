"""The governor on simulated phones, and what it costs on this machine.

python tools/benchmarks/governor.py simulate [--phones N] [--tuning]
python tools/benchmarks/governor.py cost
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support import simulated_phone as simulation
from support.stand_in_sensors import battery_json

from mobile_llm.power.governor import Governor
from mobile_llm.power.policy import Limits


def simulate(seeds: range) -> None:
    limit = Limits.of().held_temp()
    excesses, shares, cool_costs, throttled, unpaced_throttled = [], [], [], 0, 0
    for design in map(simulation.Design.random, seeds):
        phone, unpaced = simulation.Phone(design).run(), simulation.at_constant_duty(design, 1)
        excesses.append(phone.peak - limit)
        throttled += phone.throttled_seconds > 0
        unpaced_throttled += unpaced.throttled_seconds > 0
        if unpaced.peak > limit - 4:
            shares.append(phone.tokens / simulation.best_constant_tokens(design, limit + 1))
        else:
            cool_costs.append(1 - phone.tokens / simulation.Phone(design).run(power="fast").tokens)
    print(f"SIMULATION of 30 minutes, balanced, limit {limit:g} C, seeds {seeds[0]} to {seeds[-1]}")
    print(f"peak over the limit: worst {max(excesses):.2f} C; {sum(excess > 1 for excess in excesses)} past 1 C")
    print(
        f"tokens against the best constant rate, {len(shares)} warm phones: worst {min(shares):.1%}, "
        f"median {statistics.median(shares):.1%}; {sum(share < 0.9 for share in shares)} under 90%"
    )
    print(f"tokens lost on the {len(cool_costs)} that stay 4 C under the limit: worst {max(cool_costs, default=0):.2%}")
    print(f"phones that met the system's throttle: {throttled} paced, {unpaced_throttled} unpaced")


def cost() -> None:
    """With a stand-in `termux-battery-status` that reports a cool phone."""
    with tempfile.TemporaryDirectory() as folder:
        command = Path(folder, "termux-battery-status")
        command.write_text(f"#!/bin/sh\ncat <<'END'\n{battery_json()}END\n")
        command.chmod(0o755)
        os.environ["PATH"] = folder + os.pathsep + os.environ["PATH"]
        cancel, began = threading.Event(), time.perf_counter()
        governor = Governor()
        print(f"start: {(time.perf_counter() - began) * 1e3:.1f} ms")
        governor.begin(cancel)
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 3:
            governor.pace(1, 1e-6, cancel)
            calls += 1
        print(f"a step: {elapsed / calls * 1e6:.1f} us")
        used = time.process_time()
        time.sleep(3)
        print(f"idle: {(time.process_time() - used) / 3:.3%} of a core, {threading.active_count() - 1} threads")
        governor.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["simulate", "cost"])
    parser.add_argument("--phones", type=int, default=200)
    parser.add_argument("--tuning", action="store_true", help="use the seeds that the constants were chosen on")
    arguments = parser.parse_args()
    if arguments.what == "cost":
        cost()
    else:
        simulate((simulation.TUNING_SEEDS if arguments.tuning else simulation.HELD_OUT_SEEDS)[: arguments.phones])
