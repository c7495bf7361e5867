"""The instructions that llama.cpp's Arm kernels run for a layer's products, from the source in MOBILE_LLM_PEER.

It needs Debian's libstdc++-12-dev-arm64-cross for headers. To llama.cpp's gain, only the products are counted, with the
Q8_0 quantiser (its cheapest) for 4 tokens or more, and no norm, activation or waiting.
"""

import subprocess
import tempfile
from pathlib import Path

from mobile_llm import storage
from mobile_llm.models.shapes import Shape
from tools.arm_model import CLANG, Paths, add, trace

ROWS, MOST_TOKENS = 32, 32  # that are traced
DRIVER = """
void PRODUCT(int, float *, long, const void *, const void *, int, int), QUANTIZE(const float *, void *, long);
static float weights[1 << 20], inputs[1 << 20], out[1 << 16];
void _start(void) {
    CALL;
    __asm__ volatile("mov x0, 0; mov x8, 93; svc 0");
}
"""


def layer_paths(peer: Path, qemu: list[str], march: str, shape: Shape, type: str, tokens: int) -> Paths:
    run = 8 if "i8mm" in march else 4
    name = type[0].lower() + type[1:] + (f"_8x{run}_q8_K" if type.endswith("K") else f"_4x{run}_q8_0")
    product, quantize = f"ggml_{'gemm' if tokens > 1 else 'gemv'}_{name}", f"ggml_quantize_mat_q8_0_4x{run}"
    compiler = [CLANG, "--target=aarch64-linux-gnu", f"-march={march}", "-O3", "-DNDEBUG", "-w"]
    kernels = _kernels(peer, compiler, march)

    def traced(call: str) -> Paths:
        macros = [f"-DPRODUCT={product}", f"-DQUANTIZE={quantize}", f"-DCALL={call}"]
        link = [
            "-nostdlib",
            "-static",
            "--ld-path=/usr/bin/ld.lld",
            "-Wl,--gc-sections,--unresolved-symbols=ignore-all",
        ]
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(folder, "driver.c"), Path(folder, "driver")
            source.write_text(DRIVER)
            subprocess.run([*compiler, *macros, *link, source, kernels, "-o", program], check=True)
            return trace([*qemu, program])

    kv, some = shape.width // shape.heads * shape.kv_heads, min(tokens, MOST_TOKENS)
    paths: Paths = {}
    for cols, rows, inputs in ((shape.width, 2 * (shape.width + kv + shape.hidden), 3), (shape.hidden, shape.width, 1)):
        call = f"PRODUCT({cols}, out, {ROWS}, weights, inputs, {some}, {ROWS})"
        add(paths, traced(call), rows / ROWS * tokens / some)
        if tokens > 1:
            add(paths, traced(f"QUANTIZE(inputs, out, {cols})"), inputs * tokens / 4)
    return paths


def _kernels(peer: Path, compiler: list[str], march: str) -> Path:
    ggml = (peer / "llama.cpp/ggml").resolve()
    source = ggml / "src/ggml-cpu/arch/arm/repack.cpp"
    built = storage.cache_dir() / "arm" / f"peer-{march}-{source.stat().st_size}.o"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        folders = [f"-I{ggml / folder}" for folder in ("include", "src", "src/ggml-cpu")]
        subprocess.run([*compiler, *folders, "-ffunction-sections", "-c", source, "-o", built], check=True)
    return built
