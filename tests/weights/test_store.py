import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.checkpoints import checkpoint, save
from support.fake_hub import FakeHub, SocksProxy, listed
from support.gguf_bytes import gguf, number, split_model, tensor, text, tiny_model

from mobile_llm.cli.main import execute
from mobile_llm.engine import supported
from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import hub as client
from mobile_llm.weights import pull, store
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.stored_model import models_dir

MODEL = tiny_model(weights=500_000)
SMALL = tiny_model()


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=slept.append))
    return slept


@pytest.fixture
def elsewhere():
    server = FakeHub()
    yield server
    server.close()


@pytest.fixture(autouse=True)
def hub(monkeypatch, pauses, tmp_path):
    server = FakeHub()
    server.repos["me/tiny"] = {"README.md": b"Hi", "tiny-Q4_0.gguf": MODEL, "tiny-Q8_0.gguf": SMALL}
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.close()


def names():
    return [model.name for model in store.stored()]


def leftovers():
    return [path for path in models_dir().rglob("*") if path.is_file()]


def interrupt(model):
    def stop_halfway(label, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.resolve(model, stop_halfway)


def test_pull_reports_progress_and_every_spelling_then_needs_no_network(hub):
    steps = []
    path = store.resolve("me/tiny", lambda *step: steps.append(step))
    assert path.read_bytes() == MODEL
    assert steps == sorted(steps) and len(steps) > 10
    assert steps[-1] == ("Downloading me/tiny:Q4_0", len(MODEL), len(MODEL))
    assert [(model.name, model.path, model.size) for model in store.stored()] == [("me/tiny:Q4_0", path, len(MODEL))]
    hub.requests.clear()
    link = "https://huggingface.co/me/tiny/resolve/main/tiny-Q4_0.gguf?download=true"
    for spelling in ["me/tiny", "ME/Tiny:q4_0", "me/tiny:tiny-Q4_0.gguf", "hf.co/me/tiny:Q4_0", link, path, str(path)]:
        assert store.resolve(spelling) == path
    assert hub.requests == []


def test_a_stored_model_is_found_without_importing_requests_or_numpy():
    path = store.resolve("me/tiny:Q8_0")
    code = (
        "import sys; from mobile_llm.weights import store\n"
        "print(store.resolve('me/tiny:Q8_0'), 'requests' in sys.modules, 'numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{path} False False\n"


def test_a_store_of_format_1_opens():
    fields = {"format": 1, "name": "gemma3-1b", "source": "old/place", "file": "a/old-Q4_0.gguf", "stamp": ""}
    folder = save(models_dir() / "any", {"model.json": json.dumps(fields).encode(), "old-Q4_0.gguf": SMALL})
    save(models_dir() / "damaged", {"model.json": b"[", "old-Q4_0.gguf": SMALL})
    assert names() == ["gemma3-1b"]
    assert store.resolve("gemma3-1b") == store.resolve("old/place") == folder / "old-Q4_0.gguf"


def test_a_short_name_is_resolved_by_listing(hub):
    hub.repos["ggml-org/gemma-3-1b-it-GGUF"] = {"renamed.Q4_K_M.gguf": SMALL, "renamed.Q8_0.gguf": MODEL}
    assert store.resolve("Gemma3-1B").read_bytes() == SMALL
    assert store.resolve("gemma3-1b:q8_0").read_bytes() == MODEL
    assert names() == ["gemma3-1b", "gemma3-1b:Q8_0"]
    store.remove("gemma3-1b")
    assert names() == ["gemma3-1b:Q8_0"]


def test_files_of_one_type_are_kept_apart(hub):
    hub.repos["me/two"] = {"a-Q4_0.gguf": SMALL, "b-Q4_0.gguf": MODEL}
    assert store.resolve("me/two:a-Q4_0.gguf").read_bytes() == SMALL
    assert store.resolve("me/two:b-Q4_0.gguf").read_bytes() == MODEL
    assert [store.resolve(name).read_bytes() for name in names()] == [SMALL, MODEL]
    with pytest.raises(MobileLLMError, match="could be any of"):
        store.resolve("me/two:Q4_0")


@pytest.mark.parametrize(
    ("link", "revision", "file"),
    [
        ("?show_file_info=tiny-Q8_0.gguf", "", "tiny-Q8_0.gguf"),
        ("/tree/main?library=x&show_file_info=new%2Fa+b-Q6_K.gguf#top", "", "new/a+b-Q6_K.gguf"),
        ("/tree/main/new", "", "new/a+b-Q6_K.gguf"),
        (":Q8_0?local-app=llama.cpp", "", "tiny-Q8_0.gguf"),
        (f"/resolve/{'1a' * 20}/tiny-Q4_0.gguf?download=true", f"@{'1a' * 20}", "tiny-Q4_0.gguf"),
        ("/blob/refs%2Fpr%2F3/tiny-Q4_0.gguf", "@refs/pr/3", "tiny-Q4_0.gguf"),
        ("/resolve/refs/pr/3/tiny-Q4_0.gguf", "@refs/pr/3", "tiny-Q4_0.gguf"),
        ("/tree/V2", "@V2", "tiny-Q4_0.gguf"),
    ],
)
def test_a_link_gives_the_file_that_it_shows(hub, link, revision, file):
    usual = store.resolve("me/tiny")
    hub.repos.setdefault(f"me/tiny{revision}", {})[file] = meant = tiny_model(seed=5)
    path = store.resolve(f"https://www.huggingface.co/me/tiny{link}")
    assert path.read_bytes() == meant
    hub.requests.clear()
    assert store.resolve(f"hf.co/me/tiny{link}") == path and store.resolve("me/tiny") == usual
    assert {store.resolve(name) for name in names()} == {usual, path} and hub.requests == []


def test_a_revision_that_is_absent_is_named():
    with pytest.raises(MobileLLMError, match="no branch or commit v9"):
        store.resolve("hf.co/me/tiny/tree/v9")


def test_a_stored_variant_does_not_pass_for_the_plain_type(hub):
    hub.repos["me/qad"] = {"a-QAD-Q4_0.gguf": SMALL, "a-Q4_0.gguf": MODEL, "a-UD-Q4_K_XL.gguf": tiny_model(seed=2)}
    for _ in range(2):
        hub.requests.clear()
        pulled = [store.resolve(f"me/qad:{tag}").read_bytes() for tag in ("QAD-Q4_0", "Q4_0", "q4_k_xl")]
        assert pulled == list(hub.repos["me/qad"].values())
    assert hub.requests == []


def test_a_drafter_that_was_stored_as_the_model_is_passed_over():
    fields = {"format": 1, "name": "me/tiny:Q4_0", "source": "me/tiny", "file": "dflash-Q4_0.gguf", "stamp": ""}
    save(models_dir() / "any", {"model.json": json.dumps(fields).encode(), "dflash-Q4_0.gguf": SMALL})
    assert store.resolve("me/tiny").read_bytes() == MODEL


def test_a_refusal_by_the_download_host_is_retried_at_a_new_address(hub, elsewhere):
    hub.redirect_to, elsewhere.repos = elsewhere.url, hub.repos
    elsewhere.download_answers = [(403, {}, b"Request has expired")] * 2
    assert store.resolve("me/tiny").read_bytes() == MODEL and len(hub.downloads) == 3
    elsewhere.download_answers = [(403, {}, b"")] * 100
    with pytest.raises(MobileLLMError, match=r"download host refuses me/tiny \(HTTP 403\)"):
        store.resolve("me/tiny:Q8_0")


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({}, "Bearer hf_home"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "."}, "Bearer hf_home"),
        ({"HF_TOKEN_PATH": "other"}, "Bearer hf_other"),
        ({"HF_TOKEN": "hf_set"}, "Bearer hf_set"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_the_token_of_a_login_is_used(hub, monkeypatch, tmp_path, variables, sent):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "huggingface", {"token": b"hf_home\r\n"})
    Path("other").write_text("hf_other")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store.resolve("me/tiny:Q8_0")
    assert {request.token for request in hub.requests} == {sent}


def test_a_socks_proxy_is_used_and_a_bad_one_is_named(hub, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with SocksProxy(hub) as proxy:
        address = f"127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("ALL_PROXY", f"socks5://{address}")
        assert store.resolve("me/tiny").read_bytes() == MODEL and proxy.tunnels == 2
        proxy.shutdown()
    for scheme in ("socks5", "socks9"):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@{address}")
        with pytest.raises(MobileLLMError, match="ALL_PROXY") as refusal:
            store.resolve("me/tiny:Q8_0")
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_drops_at_30_and_70_percent_resumes(hub, ranges):
    listings = []
    hub.drops, hub.honours_ranges = [len(MODEL) * 3 // 10, len(MODEL) * 7 // 10], ranges
    hub.on_download = lambda: listings.append(names())
    assert store.resolve("me/tiny").read_bytes() == MODEL
    first, second, third = (int((request.range or "bytes=0-")[6:-1]) / len(MODEL) for request in hub.downloads)
    assert first == 0 and 0.23 < second <= 0.3 and 0.63 < third <= 0.7
    assert listings == [[], [], []]


def test_drops_never_end_a_download_that_is_getting_further(hub):
    hub.drops = list(range(client.CHUNK, len(MODEL), client.CHUNK))
    assert len(hub.drops) > 2 * len(client.DOWNLOAD_PAUSES)
    assert store.resolve("me/tiny").read_bytes() == MODEL


def test_a_download_that_gets_no_further_ends_and_is_kept(hub):
    hub.drops, hub.honours_ranges = [len(MODEL) // 2] * 100, False
    with pytest.raises(MobileLLMError, match="downloads resume"):
        store.resolve("me/tiny")
    assert (names(), [model.name for model in store.unfinished()]) == ([], ["me/tiny:Q4_0"])
    assert store.remove("me/tiny") > len(MODEL) / 3
    assert leftovers() == []


def test_an_interrupted_pull_resumes_later(hub):
    interrupt("me/tiny")
    assert names() == []
    assert store.resolve("me/tiny").read_bytes() == MODEL
    assert int(hub.downloads[-1].range[6:-1]) > len(MODEL) / 2
    assert store.unfinished() == [] and len(leftovers()) == 2


def test_a_file_replaced_on_the_hub_starts_afresh(hub):
    interrupt("me/tiny")
    hub.repos["me/tiny"]["tiny-Q4_0.gguf"] = newer = tiny_model(500_000, seed=1)
    assert store.resolve("me/tiny").read_bytes() == newer
    assert len(leftovers()) == 2


def test_wrong_and_endless_bodies(hub):
    hub.download_answers = [(200, {}, MODEL[:-1] + b"\xff")]
    with pytest.raises(MobileLLMError, match="hash is wrong"):
        store.resolve("me/tiny")
    assert leftovers() == []
    hub.download_answers = [(206, {"Content-Range": "bytes 5-9/10"}, b"wrong"), (200, {}, MODEL * 3)]
    assert store.resolve("me/tiny").read_bytes() == MODEL


def test_a_deleted_file_is_pulled_again():
    store.resolve("me/tiny").unlink()
    assert names() == []
    assert store.resolve("me/tiny").read_bytes() == MODEL


def test_two_pulls_at_once_download_once_and_rm_keeps_out(hub):
    waiting, release = threading.Event(), threading.Event()
    hub.on_download = lambda: release.wait(20)

    def progress(label, done, total):
        if label.startswith("Waiting") and hub.downloads:
            waiting.set()

    with ThreadPoolExecutor(2) as pool:
        pulls = [pool.submit(store.resolve, name, progress) for name in ("me/tiny", "me/tiny:q4_0")]
        try:
            assert waiting.wait(20)
            with pytest.raises(MobileLLMError, match="being pulled"):
                store.remove("me/tiny")
        finally:
            release.set()
    assert [pull.result().read_bytes() for pull in pulls] == [MODEL, MODEL]
    assert len(hub.downloads) == 1 and len(leftovers()) == 2


def test_the_token_goes_to_the_endpoint_alone(hub, elsewhere, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\r\n")
    elsewhere.repos, elsewhere.drops = hub.repos, [len(MODEL) // 2]
    hub.redirect_to = hub.link_host = elsewhere.url
    hub.page_size = 1
    assert store.resolve("me/tiny").read_bytes() == MODEL
    assert [request.token for request in hub.requests] == ["Bearer hf_secret"] * 6  # four pages, and two tries
    assert [(request.token, bool(request.range)) for request in elsewhere.requests] == [(None, False), (None, True)]


def test_a_renamed_repository_is_followed_with_the_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.listing_answers = [(307, {"Location": "/api/models/me/tiny/tree/main?recursive=true"}, b"")]
    hub.download_answers = [(307, {"Location": "/me/tiny/resolve/main/tiny-Q4_0.gguf"}, b"")]
    assert store.resolve("me/old").read_bytes() == MODEL
    assert {request.token for request in hub.requests} == {"Bearer hf_secret"}


def test_errors_show_no_secret(hub, elsewhere, monkeypatch):
    hub.redirect_to, elsewhere.repos, elsewhere.drops = elsewhere.url, hub.repos, [0] * 100
    for token, message in [("hf_secret", "Cannot reach"), ("hf_secret\nmore", "HF_TOKEN holds")]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(MobileLLMError, match=message) as refusal:
            store.resolve("me/tiny")
        assert "secret" not in str(refusal.value)


def test_short_rate_limits_and_outages_are_waited_out(hub, pauses):
    hub.listing_answers = [(429, {"RateLimit": '"api";r=0;t=7'}, b""), (503, {}, b"")]
    hub.download_answers = [(429, {"Retry-After": "9"}, b"")]
    assert store.resolve("me/tiny").read_bytes() == MODEL
    assert pauses == [7, 1, 9]


def listing(**changes):
    return [(200, {}, json.dumps([listed("a-Q4_0.gguf", SMALL) | changes]).encode())]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(401, {}, b"")], "not found .* or is private"),
        ([(403, {"X-Error-Code": "GatedRepo"}, b"")], "is gated. Accept its terms"),
        (listing(lfs={"oid": "*" * 64}), "is gated"),
        ([(429, {"Retry-After": "240"}, b"")], "in 240 seconds, or set HF_TOKEN"),
        ([(500, {}, b"")] * 3, "HTTP 500"),
        ([(200, {}, b"<html>Sign in to the Wi-Fi")], "did not answer with a list"),
        ([(200, {}, b'{"error": 1}')], "did not answer with a list"),
        (listing(lfs={"oid": "../../escape"}), "did not answer with a list"),
        (listing(size=-1), "did not answer with a list"),
        (listing(size=1 << 49), "needs .* MB of free space"),
        (listing(path="mmproj-F16.gguf"), "no GGUF language model"),
        (listing(path="a-00001-of-99999.gguf"), "missing the part 'a-00002-of-99999.gguf'"),
        ([(200, {"Link": '</?cursor=0>; rel="next"'}, b"[]")] * 100, "more than 100 pages"),
        ([(302, {"Location": "/api/models/me/tiny/tree/main"}, b"")] * 40, "no usable address"),
    ],
)
def test_refusals_before_any_download(hub, answers, message):
    hub.listing_answers = list(answers)
    with pytest.raises(MobileLLMError, match=message):
        store.resolve("me/tiny")
    assert hub.downloads == [] and leftovers() == []


def test_offline_and_a_bad_endpoint(hub, monkeypatch, pauses):
    hub.close()
    with pytest.raises(MobileLLMError, match=r"Cannot reach 127\.0\.0\.1"):
        store.resolve("me/tiny")
    assert sum(pauses) < 2
    monkeypatch.setenv("HF_ENDPOINT", "127.0.0.1")
    with pytest.raises(MobileLLMError, match="HF_ENDPOINT is not"):
        store.resolve("me/tiny")


def test_free_space_counts_what_is_already_here(monkeypatch):
    interrupt("me/tiny")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000_000 + len(MODEL) // 4))
    with pytest.raises(MobileLLMError, match="free space"):
        store.resolve("me/tiny")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000_000 + len(MODEL) // 2))
    assert store.resolve("me/tiny").read_bytes() == MODEL


def test_a_disk_that_fills_keeps_the_download():
    def full(label, done, total):
        if done:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(MobileLLMError, match=r"No space left.*Free some space"):
        store.resolve("me/tiny", full)
    assert names() == [] and store.unfinished()[0].size > 0


@pytest.mark.parametrize(
    "name",
    ["/tmp/x.gguf", "a\\..\\x.gguf", "\x1b[2J\n.gguf", "-rf.GGUF", ".gguf", "é" * 300 + ".gguf", "a?b#c%41.gguf"],
)
def test_hostile_file_names_stay_in_the_store(hub, name):
    hub.repos["me/odd"] = {name: SMALL}
    path = store.resolve("me/odd")
    assert path.read_bytes() == SMALL and path.parent.parent == models_dir()
    assert path.name.isascii() and path.name.isprintable() and path.name[0] not in ".-"
    assert store.resolve(names()[0]) == path


def test_a_name_that_climbs_is_never_requested(hub):
    hub.listing_answers, hub.download_answers = listing(path="../../../../x/y/z/w/a.gguf"), [(200, {}, SMALL)]
    with pytest.raises(MobileLLMError, match="did not answer with a list"):
        store.resolve("me/tiny")
    assert hub.downloads == []


def test_a_split_model_is_pulled_whole(hub):
    hub.repos["me/split"] = {f"Q4_0/{name}": data for name, data in split_model().items()}
    file = GGUFFile(store.resolve("me/split:Q4_0"))
    assert [each.floats()[0, 0] for each in file.tensors.values()] == [0, 1, 2]
    assert names() == ["me/split:Q4_0"]
    assert store.resolve("me/split:tiny-Q4_0-00002-of-00003.gguf") == file.path


def test_a_download_that_is_no_model_is_not_kept(hub):
    hub.repos["me/bad"] = {"bad.gguf": gguf([], [tensor("t", type=999)])}
    with pytest.raises(MobileLLMError, match=r"not kept: bad.gguf holds .* unknown tensor type 999"):
        store.resolve("me/bad")
    assert leftovers() == []


def test_a_checkpoint_is_converted_and_its_sources_deleted(hub):
    unused = {"consolidated.safetensors": b"?", "onnx/model.safetensors": b"?"}
    hub.repos["me/llama"] = checkpoint(unused)
    assert GGUFFile(store.resolve("me/llama")).tensors["blk.0.ffn_up.weight"].type.name == "Q8_0"
    assert names() == ["me/llama:Q8_0"] and len(leftovers()) == 2 and len(hub.downloads) == 4
    with pytest.raises(MobileLLMError, match=r"cannot be converted to Q4_K_M. Choose one of: Q4_0, Q8_0, F16"):
        store.resolve("me/llama:Q4_K_M")


def test_an_unconvertible_checkpoint_is_refused_before_its_weights(hub):
    hub.repos["me/t5"] = checkpoint(model_type="t5")
    with pytest.raises(MobileLLMError, match="model_type is 't5'"):
        store.resolve("me/t5")
    assert not any("safetensors" in request.path for request in hub.downloads) and leftovers() == []


def test_paths_never_reach_the_network(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = save(tmp_path / "my models", {"a:b.GGUF": SMALL, "mmproj.gguf": b""}) / "a:b.GGUF"
    for spelling in ["my models/a:b.GGUF", "~/my models/a:b.GGUF", "my models", path.parent, Path("~/my models")]:
        assert store.resolve(spelling).samefile(path)
    for spelling in ["models/typo.gguf", "./me/tiny", "/no/such/folder", Path("me/tiny"), "no/such.GGUF"]:
        with pytest.raises(MobileLLMError, match="does not exist"):
            store.resolve(spelling)
    for spelling in ["", ":", "a/b/c", "me/ti ny", "/a\0b", "x" * 5000]:
        with pytest.raises(MobileLLMError, match="no model or file named"):
            store.resolve(spelling)
    with pytest.raises(MobileLLMError, match="Did you mean smollm2-360m"):
        store.resolve("smolm2-360")
    assert hub.requests == []


def test_rm_touches_only_what_is_named_in_the_store(tmp_path):
    own = save(tmp_path / "own", {"model.gguf": SMALL})
    store.resolve("me/tiny:Q4_0"), store.resolve("me/tiny:Q8_0")
    for name in [str(own), str(own / "model.gguf"), "..", "", "me/other", str(models_dir())]:
        with pytest.raises(MobileLLMError, match="No stored model"):
            store.remove(name)
    with pytest.raises(MobileLLMError, match="could be any of me/tiny:Q4_0, me/tiny:Q8_0"):
        store.remove("me/tiny")
    assert store.remove("me/tiny:q4_0") == len(MODEL)
    assert names() == ["me/tiny:Q8_0"] and (own / "model.gguf").exists()


LLAMA = text("general.architecture", "llama")


@pytest.mark.parametrize(
    ("keys", "type", "named"),
    [
        ([text("general.architecture", "olmoe")], 0, "architecture 'olmoe'"),
        ([text("general.architecture", "clip")], 0, "vision projector"),
        ([LLAMA, number("llama.expert_count", 8)], 0, "mixture of experts"),
        ([LLAMA, text("tokenizer.ggml.model", "gpt2"), text("tokenizer.ggml.pre", "viking")], 0, "'viking'"),
        ([LLAMA], 31, "unknown tensor type"),
    ],
)
def test_a_model_that_cannot_run_is_refused_early_in_its_download(hub, monkeypatch, keys, type, named):
    monkeypatch.setattr(pull, "PREVIEW_BYTES", 1_100_000)
    hub.repos["me/big"] = {"big.gguf": gguf(keys, [tensor("weight", (1 << 20,), type)], bytes(4 << 20))}
    steps = []
    with pytest.raises(MobileLLMError, match=named):
        supported.fetch("me/big", lambda label, done, total: steps.append(done))
    assert max(steps) < 1_300_000 and leftovers() == []


def test_a_header_longer_than_the_preview_is_no_reason_to_refuse(monkeypatch):
    monkeypatch.setattr(pull, "PREVIEW_BYTES", 1000)
    assert supported.fetch("me/tiny", lambda *_: None).read_bytes() == MODEL


def test_commands(capsys):
    def run(*arguments, status=0):
        assert execute(list(arguments)) == status
        return capsys.readouterr()

    assert run("list").out == "" and run("list", "--json").out == "[]\n"
    interrupt("me/tiny")
    assert "Unfinished: me/tiny:Q4_0 holds 1 MB" in run("list").err
    assert "is not a GGUF file" in run("pull", __file__, status=1).err
    path = run("pull", "me/tiny").out.strip()
    assert run("list").out.split() == ["me/tiny:Q4_0", "2", "MB"]
    assert json.loads(run("list", "--json").out) == [{"name": "me/tiny:Q4_0", "size": len(MODEL), "path": path}]
    assert "has no Q2_K. Choose one of: Q4_0, Q8_0." in run("pull", "me/tiny:Q2_K", status=1).err
    assert run("list", "--catalogue").out.split()[:3] == ["smollm2-135m", "145", "MB"]
    assert "Deleted the stored copy of me/tiny" in run("rm", "me/tiny").err
    assert "No stored model" in run("rm", "me/tiny", status=1).err
