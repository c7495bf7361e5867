"""With an empty cache: seconds to the first token, then until the background has nothing left to do.

python tools/as_phone.py adreno-740 --slow-builds 3 -- python tools/benchmarks/first_start.py MODEL [IDLE_SECONDS]
"""

import os
import sys
import tempfile
import time


def main(model: str, idle_seconds: str = "600") -> None:
    began = time.perf_counter()
    from mobile_llm import LLM

    def reply(llm: LLM) -> None:
        pieces = iter(llm.generate("Once upon a time", max_tokens=100, temperature=0, ignore_eos=True))
        next(pieces)
        first = time.perf_counter()
        rate = sum(1 for _ in pieces) / (time.perf_counter() - first)
        place = llm.info.gpu or "CPU"
        print(f"{first - began:6.1f} s  first token; {rate:.0f} tokens/s on the {place}: {llm.info.reason}", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        with LLM(model, power="fast", speculate=False, notify=print) as llm:
            reply(llm)
            if preparation := llm.scheduler.session.loader.preparation:
                preparation.thread.join(float(idle_seconds))
                print(
                    f"{time.perf_counter() - began:6.1f} s  {'prepared' if preparation.ended else 'not prepared yet'}"
                )
            reply(llm)


if __name__ == "__main__":
    main(*sys.argv[1:])
