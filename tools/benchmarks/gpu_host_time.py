#!/usr/bin/env python3
"""The host's time for a token on a GPU, against that of its enqueue calls alone.

The model has random weights, 30 layers and 152k tokens, and is sampled by default. The host's time is all that the
generating loop takes but the wait for the GPU.
"""

import statistics
import time

from mobile_llm import LLM
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.program import Extent
from mobile_llm.device.driver import load_opencl
from mobile_llm.models.shapes import RandomFile
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.kernel_executable import KernelExecutable

TOKENS = 200


def main() -> None:
    with LLM(RandomFile("360M", layers=30, vocabulary=151936), device="gpu", speculate=False) as llm:
        backend, enqueue = llm.executable, load_opencl().enqueue_nd_range_kernel
        assert isinstance(backend, KernelExecutable) and isinstance(backend.runner, GPURunner)
        runner, bucket, host, bare = backend.runner, backend.program.buckets[1], [], []
        work = runner.prepare([(launch, launch.groups(Extent(1))) for launch in (*bucket.body, *bucket.head)])
        reply = llm.generate([1, 300, 301], max_tokens=TOKENS, ignore_eos=True, seed=0)
        for _ in range(TOKENS - 1):
            runner.wait()
            began = time.perf_counter()
            next(reply)
            host.append(time.perf_counter() - began)
        reply.close()
        calls = [call for some in work for call in some]
        llm.reset()
        cache = backend.new_cache()
        cache.reserve(sequence := cache.new_sequence(), 1)
        step = Batch([Extension(sequence, [1])]).step(backend.program.retentions, [0])
        for _ in range(TOKENS):
            runner.start([])  # so that the write waits for the last turn
            runner.write(backend.program.step, step)
            began = time.perf_counter()
            for call in calls:
                enqueue(*call)
            bare.append(time.perf_counter() - began)
        whole, alone = statistics.median(host), statistics.median(bare)
        print(f"{llm.info.gpu}, {len(calls)} launches: {whole * 1e6:.0f} us a token, {alone * 1e6:.0f} us bare")
        print(f"ratio {whole / alone:.2f}")


if __name__ == "__main__":
    main()
