import dataclasses
import json
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support.programs import need

from mobile_llm.device import cpu
from mobile_llm.device.profile import Profile

ROOT = Path(__file__).parents[2]
RECORDS = {record["label"]: record for record in json.loads((ROOT / "tests/fixtures/devices.json").read_text())}
PHONES = json.loads((ROOT / "tools/phones.json").read_text())

# label: vendor, family, model, generation, compiler, dots
EXPECTED = {
    "Adreno 505": ("adreno", "adreno", "505", "5xx", "E031.36.02.00", ""),
    "Adreno 630 (Galaxy S9)": ("adreno", "adreno", "630", "6xx", "E031.37.03.00", ""),
    "Adreno 619 (Galaxy F23, Termux)": ("adreno", "adreno", "619", "6xx", "", ""),
    "Adreno 643": ("adreno", "adreno", "643", "6xx", "E031.50.15.00", ""),
    "Adreno 650 (Termux)": ("adreno", "adreno", "650", "6xx", "E031.37.12.01", "qcom"),
    "Adreno 730 (Snapdragon 8+ Gen 1)": ("adreno", "adreno", "730", "7xx", "E031.38.11.12", "qcom"),
    "Adreno 740 (Galaxy S23)": ("adreno", "adreno", "", "", "E031.41.03.62", "qcom khr"),
    "Adreno 740 (QCS8550 board, model missing from every string)": ("adreno", "adreno", "", "", "E031.42.20.00", ""),
    "Adreno 750": ("adreno", "adreno", "750", "7xx", "E031.45.02.06", "qcom khr"),
    "Adreno 830 (driver 0800.56.1)": ("adreno", "adreno", "830", "8xx", "E031.47.18.42", ""),
    "Adreno 830 (early driver)": ("adreno", "adreno", "830", "8xx", "E031.47.18.13", ""),
    "Adreno 840": ("adreno", "adreno", "840", "8xx", "E031.50.19.14", ""),
    "Mali-G71 (Bifrost, HiKey board)": ("mali", "mali", "G71", "bifrost", "r9p0", ""),
    "Mali-G52 (Bifrost, RK3576 board)": ("mali", "mali", "G52", "bifrost", "g13p0", "khr arm"),
    "Mali-G57 MC2 (Valhall, Dimensity 700)": ("mali", "mali", "G57", "valhall", "r26p0", ""),
    "Mali-G77 MC9 (Valhall, Dimensity 8050)": ("mali", "mali", "G77", "valhall", "r32p1", "arm_acc arm"),
    "Mali-G610 (Valhall, RK3588 board)": ("mali", "mali", "G610", "valhall", "g6p0", "arm_acc arm"),
    "Mali-G710 (Valhall, 7 cores)": ("mali", "mali", "G710", "valhall", "", ""),
    "Mali-G710 (Pixel 7)": ("mali", "mali", "G710", "valhall", "r51p0", ""),
    "Mali-G715 (Valhall, 7 cores, Android 17)": ("mali", "mali", "G715", "valhall", "r54p3", "khr arm_acc arm"),
    "Immortalis-G925 (5th gen, Dimensity 9400)": ("mali", "mali", "G925", "5th-gen", "r49p1", "khr"),
    "Mali-G1-Ultra (Termux)": ("mali", "mali", "G1", "5th-gen", "", "khr"),
    "Xclipse 940": ("xclipse", "generic", "", "", "", ""),
    "PowerVR GE8320 (Galaxy A12)": ("powervr", "generic", "", "", "1.13@5776728", ""),
    "PowerVR BXE-4-32 (RISC-V board)": ("powervr", "generic", "", "", "1.19@6345021", ""),
    "rusticl on Adreno 630 (OnePlus 6)": ("adreno", "generic", "630", "6xx", "25.0.7-2", ""),
    "rusticl on Adreno 630 (POCO F1)": ("adreno", "generic", "630", "6xx", "", "khr"),
    "clvk on Adreno 750 (Termux)": ("adreno", "generic", "750", "7xx", "", ""),
    "clvk on PowerVR GE8322 (Termux)": ("powervr", "generic", "", "", "", ""),
}


def profile_of(label):
    record = RECORDS[label]
    strings = {"platform": "platform_name", "name": "name", "maker": "vendor", "version": "version"}
    strings |= {"driver": "driver_version", "c_version": "opencl_c_version"}
    extensions = frozenset(record["extensions"] or record["extensions_partial"] or ())
    return Profile(**{field: record[key] or "" for field, key in strings.items()}, extensions=extensions)


@pytest.mark.parametrize("label", RECORDS)
def test_real_devices_are_classified(label):
    p = pickle.loads(pickle.dumps(profile_of(label)))
    assert (p.vendor, p.family, p.model, p.generation, p.compiler, " ".join(p.dots)) == EXPECTED[label]
    assert p.memory_strategies == ("mapped", "copy")


def test_other_devices():
    assert Profile(platform="rusticl", name="Mali-G52 (Panfrost)", maker="Arm").family == "generic"
    assert Profile(platform="ARM Platform", name="Cortex-A76", is_gpu=False).family == "cpu"
    novel = Profile(platform="Novel", name="Novel 1")
    assert (novel.vendor, novel.family, novel.standards) == ("unknown", "generic", ("CL1.1", "CL1.2"))
    nvidia = Profile(platform="NVIDIA CUDA", name="NVIDIA H100", svm=1, cuda_capability=(9, 0))
    assert (nvidia.vendor, nvidia.dots, nvidia.memory_strategies) == ("nvidia", ("nvidia",), ("copy",))
    assert dataclasses.replace(nvidia, cuda_capability=(6, 0)).dots == ()
    for model, generation in (("642L", "6xx"), ("X1-85", "X1")):
        adreno = Profile(name=f"QUALCOMM Adreno(TM) {model}")
        assert (adreno.title, adreno.generation) == (f"Adreno {model}", generation)


def test_standards_come_from_the_list_where_there_is_one():
    g715 = dataclasses.replace(profile_of("Mali-G715 (Valhall, 7 cores, Android 17)"), c_versions=("1.0", "1.2", "3.0"))
    assert g715.standards == ("CL1.2", "CL3.0")
    assert profile_of("Adreno 650 (Termux)").standards == ("CL1.1", "CL1.2", "CL2.0")


def test_faults_follow_the_compiler_and_not_the_gpu():
    assert {"wide_offsets", "mixed_precision_attention"} <= profile_of("Adreno 740 (Galaxy S23)").faults
    assert profile_of("Adreno 730 (Snapdragon 8+ Gen 1)").faults == {"wide_offsets", "vector_unpack"}
    assert profile_of("Adreno 643").faults == profile_of("Adreno 750").faults == frozenset()


def test_the_key_changes_with_any_driver_string_and_with_the_processor(monkeypatch):
    base = profile_of("Mali-G71 (Bifrost, HiKey board)")
    fields = ("platform", "platform_version", "name", "version", "driver")
    assert len({base.key, *(dataclasses.replace(base, **{field: "new"}).key for field in fields)}) == 6
    before = Profile(is_gpu=False).key
    monkeypatch.setattr(cpu, "features", lambda: frozenset({"novel"}))
    assert Profile(is_gpu=False).key != before


OPEN = """
import pickle, sys
from mobile_llm.device import context, driver
((profile, device),) = driver.find_devices()
context.open_queue(profile, device).finish()
pickle.dump(profile, sys.stdout.buffer)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="as_phone.py needs x86-64")
@pytest.mark.parametrize("name", PHONES)
def test_each_phone_is_profiled_and_opened_with_no_refusal(name, tmp_path):
    need("cc")
    report, phone = tmp_path / "counts.json", PHONES[name]
    command = [sys.executable, ROOT / "tools/as_phone.py", name, "--report", report, "--", sys.executable, "-c", OPEN]
    p = pickle.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert json.loads(report.read_text())["refusals"] == 0
    assert p.family == name.partition("-")[0].replace("powervr", "generic")
    assert (list(p.standards), p.max_group) == (phone["standards"], phone["max_work_group_size"])
    assert (p.max_alloc, p.image_1d_texels) == (phone["max_mem_alloc_size"], phone["image_max_buffer_size"])
    assert p.local_is_real == (phone["local_mem_type"] == "local")
    assert ("svm" in p.memory_strategies) == (name != "powervr")
