"""Decode speed on the CPU with and without another process spinning on one of the cores, and the cost of idling.

python tools/benchmarks/shared_core.py MODEL
"""

import os
import statistics
import subprocess
import sys
import time

from mobile_llm import LLM

ROUNDS, TOKENS, IDLE_SECONDS = 4, 64, 3


def speed(llm):
    reply = llm.generate([1], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    reply.read()
    return reply.generated_tokens / reply.decode_seconds


def main():
    alone, shared = [], []
    with LLM(sys.argv[1], device="cpu", speculate=False) as llm:
        for _ in range(ROUNDS):
            alone.append(speed(llm))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
                try:
                    os.sched_setaffinity(rival.pid, {min(os.sched_getaffinity(0))})
                    shared.append(speed(llm))
                finally:
                    rival.kill()
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        idle = (time.process_time() - began) / IDLE_SECONDS
        a, b = statistics.median(alone), statistics.median(shared)
        print(f"{llm.info.backend}: alone {a:.1f} tokens/s, shared {b:.1f} ({b / a:.0%}); idle {idle:.3%} of a core")


if __name__ == "__main__":
    main()
