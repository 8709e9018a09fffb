import json
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, try_to_load_from_cache
from loopback_hub import Hub
from sparse_checkpoint import lay_out
from support import LLAMA, weights

import vramfit
from vramfit import ModelError
from vramfit.checkpoint import hub_http
from vramfit.checkpoint.folder import read_shard

TOKEN = "hf_abcdefghijklmnop"


@pytest.fixture
def llama(hub):
    return lay_out(LLAMA, hub.root / LLAMA, 4)


def check(args=""):
    return vramfit.check(LLAMA, args, gpu="h100")


def for_shards(answer):
    return lambda request: request.path.endswith(".safetensors") and (answer(request) or True)


def test_only_headers_are_read_and_only_once(hub, llama):
    assert check().ranks == vramfit.check(llama, gpu="h100").ranks
    assert hub.bytes_sent < 200_000
    hub.requests.clear()
    check()
    assert len(hub.requests) == 1
    check(f"--revision {hub.commit}")
    assert len(hub.requests) == 1


def test_a_new_commit_is_read_again(hub, llama):
    check()
    config = llama / "config.json"
    config.write_text(config.read_text().replace("131072", "65536"))
    hub.commit = "b" * 40
    assert check().settings.max_model_len == 65536


def test_offline_after_online(hub, llama, monkeypatch):
    online = check()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert check() == online
    assert hub.requests == []


@pytest.fixture
def download(tmp_path):
    repo = tmp_path / "hub-cache" / "models--meta-llama--Llama-3.1-8B-Instruct"
    folder = lay_out(LLAMA, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    assert try_to_load_from_cache(LLAMA, "config.json") == str(folder / "config.json")
    time.sleep(0.03)  # a file that has just changed is not cached
    return folder


def test_offline_from_the_hubs_own_cache(download):
    assert check().notes == []
    shutil.rmtree(download)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        check()


def test_a_missing_shard_is_an_error_and_costs_no_snapshot(download):
    saved = vramfit.snapshot(LLAMA, "s.json")
    before = saved.read_text()
    first, second = download.glob("*.safetensors")
    first.unlink()
    for work in (check, lambda: vramfit.snapshot(LLAMA, saved)):
        with pytest.raises(ModelError, match="lacks the shard"):
            work()
    second.unlink()
    with pytest.raises(ModelError, match="left as it is"):
        vramfit.snapshot(LLAMA, saved)
    assert saved.read_text() == before


@pytest.mark.parametrize("offline", [True, False])
def test_an_edit_in_the_hubs_cache_is_seen(hub, download, monkeypatch, offline):
    lay_out(LLAMA, hub.root / LLAMA)
    check()
    config = download / "config.json"
    config.write_text(config.read_text().replace("131072", "65536"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert check().settings.max_model_len == 65536


def test_a_whole_download_stands_in_for_a_hub_that_is_down(hub, download):
    hub.intercept = lambda request: request.reply(503) or True
    assert "The Hub is unreachable" in check().notes[0]
    assert len(hub.requests) == 1
    next(download.glob("*.safetensors")).unlink()
    with pytest.raises(ModelError, match="answers 503"):
        check()


@pytest.mark.parametrize("failure", ["status 503", "status 503 for files", "offline"])
@pytest.mark.parametrize("argument", [LLAMA, "serve.sh"])
def test_older_cached_commit_never_replaces_a_snapshot(
    hub, llama, download, cli, monkeypatch, failure, argument
):
    Path("serve.sh").write_text(f"vllm serve {LLAMA}")
    hub.commit = "b" * 40
    path = vramfit.snapshot(LLAMA)
    expected_text = path.read_text()
    hub.commit = "c" * 40
    failing_prefix = f"/{LLAMA}" if failure == "status 503 for files" else "/"
    hub.intercept = lambda request: (
        request.path.startswith(failing_prefix) and (request.reply(503) or True)
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    result = cli("snapshot", argument)
    assert (result.code, result.out) == (2, "")
    assert "left as it is" in result.text
    assert path.read_text() == expected_text


def test_offline_snapshot_of_the_same_commit_is_saved_again(download):
    assert vramfit.snapshot(LLAMA) == vramfit.snapshot(LLAMA)


def test_the_rate_limit_is_waited_out_or_named(hub, llama, monkeypatch):
    resets, pauses = [300, 12], []
    monkeypatch.setattr(
        hub_http, "time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic)
    )
    hub.intercept = lambda request: (
        request.reply(429, RateLimit=f'"api";r=0;t={resets.pop()}') or True
    )
    with pytest.raises(ModelError, match="next 300 s"):
        check()
    assert pauses == [12]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SSL_CERT_FILE", "gone.pem", "TLS certificates"),
        ("ALL_PROXY", "socks5://ann:sesame@127.0.0.1:1", "SOCKS"),
        ("ALL_PROXY", "gopher://ann:sesame@127.0.0.1:1", "proxy settings"),
    ],
)
def test_a_bad_network_setting_is_named(hub, cli, monkeypatch, name, value, message):
    close_session()
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv(name, value)
    ran = cli("check", LLAMA, "--gpu", "h100")
    assert (ran.code, message in ran.text, "sesame" in ran.text) == (2, True, False)


@pytest.mark.parametrize("ghost", [False, True])
def test_a_large_index_is_fetched_only_if_it_disagrees_with_the_shards(hub, ghost):
    name = "zai-org/GLM-4.7-Flash"
    folder = lay_out(name, hub.root / name, 8)
    if ghost:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        index["weight_map"]["ghost"] = "model-00001-of-00008.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        with pytest.raises(ModelError, match="ghost"):
            vramfit.check(name, gpu="h200")
        return
    assert vramfit.check(name, gpu="h200").ranks == vramfit.check(folder, gpu="h200").ranks
    assert hub.bytes_sent < 1.15 * sum(read_shard(path)[1] for path in folder.glob("*.safetensors"))


def test_the_token_stays_with_the_endpoint(hub, llama, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub(hub.root) as storage:
        hub.intercept = for_shards(
            lambda request: request.reply(302, Location=storage.url + request.path)
        )
        assert check().verdict == "fits"
    assert {token for _, token in hub.requests} == {f"Bearer {TOKEN}"}
    assert [token for _, token in storage.requests] == [None] * 4


def test_passing_faults_are_retried(hub, llama):
    faults = [429, 503]
    hub.intercept = lambda request: faults and (request.reply(faults.pop()) or True)
    assert check().verdict == "fits"


def cut(request):
    request.reply(206, b"12", Content_Length=999, Content_Range="bytes 0-998/99999")
    request.close_connection = True


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda r: r.reply(403, X_Error_Code="GatedRepo"), "is gated"),
        (lambda r: r.reply(401), "not found on the Hub.*or is private"),
        (lambda r: r.reply(429), "rate limit"),
        (lambda r: r.reply(500), "answers 500"),
        (cut, "was cut"),
        (lambda r: time.sleep(0.5), "stalled"),
        (lambda r: r.reply(200, Content_Length=10**10), "ignores range requests"),
    ],
)
def test_faults_are_named_within_bounds(hub, llama, monkeypatch, answer, message):
    monkeypatch.setattr(hub_http, "MAX_SILENCE_S", 0.25 if message == "stalled" else 10)
    hub.intercept = for_shards(answer)
    with pytest.raises(ModelError, match=message):
        check()
    assert len(hub.requests) <= 4 + 4 * hub_http.ATTEMPTS


def test_a_missing_revision_is_an_error_in_json_too(hub, llama, cli):
    ran = cli("check", LLAMA, "--gpu", "h100", "--revision", "nope", "--json")
    assert ran.code == 2
    assert "revision" in ran.json["error"]["message"]


def test_a_snapshot_is_pinned_and_needs_no_hub(hub, llama, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    online = check()
    saved = vramfit.snapshot(LLAMA).read_text()
    assert hub.commit in saved
    assert TOKEN not in saved
    hub.requests.clear()
    assert (check().ranks, check().kv_cache, hub.requests) == (online.ranks, online.kv_cache, [])


@pytest.mark.network
def test_the_real_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    verdict = vramfit.check("HuggingFaceTB/SmolLM2-135M-Instruct", gpu="t4")
    assert verdict.verdict == "fits"
    assert weights(verdict) == pytest.approx(269_030_016, rel=0.02)
    assert not any("derived" in note for note in verdict.notes)
