"""Names on the Hub, with the real client and its cache against a small imitation of the Hub on the loopback address."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from jaxaccel.checkpoints.folder import locate
from jaxaccel.checkpoints.loading import open_checkpoint
from jaxaccel.cli import main
from tests import gguf_parts, raw_gguf

REPOSITORY = "somebody/model-GGUF"
SPLIT = ["Q8_0/model-Q8_0-00001-of-00002.gguf", "Q8_0/model-Q8_0-00002-of-00002.gguf"]
FILES = [
    *("README.md", "imatrix.gguf", "mmproj-F16.gguf", "mmproj-model-Q8_0.gguf", "mtp-model-Q4_K_M.gguf", *SPLIT),
    *("model-Q4_K_M.gguf", "model-UD-Q4_K_M.gguf", "model-UD-Q2_K_XL.gguf", "model.IQ4_XS.gguf", "model_q4_0.gguf"),
    *("model-BF16.gguf", "model-F16-Q5_0.gguf", "Q6_K/model[1].gguf", "small-Q3_K_S.gguf", "large-Q3_K_S.gguf"),
]
TAGS = "BF16, IQ4_XS, Q4_0, Q4_K_M, Q5_0, Q6_K, Q8_0, UD-Q2_K_XL, UD-Q4_K_M, large-Q3_K_S.gguf, small-Q3_K_S.gguf"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if hub.is_down:
            return  # The connection closes with no answer.
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in hub.files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            info = {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, json.dumps(info).encode())
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            name = path.split("/", 5)[5]
            hub.downloads += [name] * (self.command == "GET")
            self.answer(200, hub.files[name])
        else:
            self.answer(404, b"")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A Hub with one repository, whose files each hold their own name."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files = {name: name.encode() for name in FILES}
        hub.commit = "a" * 40
        hub.downloads = []
        hub.is_down = False
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["model-Q4_K_M.gguf"]),
        ("q4_k_m", ["model-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["model-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["model-UD-Q2_K_XL.gguf"]),
        ("IQ4_XS", ["model.IQ4_XS.gguf"]),
        ("Q4_0", ["model_q4_0.gguf"]),
        ("bf16", ["model-BF16.gguf"]),
        ("Q6_K", ["Q6_K/model[1].gguf"]),
        ("Q8_0", SPLIT),
        ("model-Q8_0-00002-of-00002.gguf", SPLIT),
        ("small-Q3_K_S.gguf", ["small-Q3_K_S.gguf"]),
        ("large", ["large-Q3_K_S.gguf"]),
    ],
)
def test_a_tag_downloads_its_files_and_no_others(server, tag, files):
    assert locate(f"{REPOSITORY}:{tag}").read_text() == files[0]
    assert sorted(server.downloads) == files


@pytest.mark.parametrize("tag", ["Q4_K", "F16", "Q4_XS", "K_M", "mmproj-F16.gguf", "imatrix", ".*", ""])
def test_an_unknown_tag_lists_the_known(server, tag):
    with pytest.raises(ValueError) as raised:
        locate(f"{REPOSITORY}:{tag}")
    assert str(raised.value) == f"{REPOSITORY} has no GGUF model with the tag {tag!r}; it has {TAGS}"
    assert not server.downloads


def test_an_ambiguous_tag_lists_its_files(server):
    with pytest.raises(ValueError, match=r"several models .*: large-Q3_K_S\.gguf, small-Q3_K_S\.gguf$"):
        locate(f"{REPOSITORY}:Q3_K_S")


def test_a_repository_without_a_tag_lists_its_tags(server):
    with pytest.raises(ValueError, match=f"as in {REPOSITORY}:Q4_K_M. The tags are {TAGS}$"):
        locate(REPOSITORY)
    assert not server.downloads


def test_a_part_that_the_repository_lacks_is_named_before_any_download(server):
    del server.files[SPLIT[0]]
    with pytest.raises(ValueError, match=f"lacks {SPLIT[0]}"):
        locate(f"{REPOSITORY}:Q8_0")
    assert not server.downloads


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (REPOSITORY, r"has no model\.safetensors and no GGUF model"),
        (f"{REPOSITORY}:Q4_0", "has no GGUF model, and a tag such as 'Q4_0'"),
        ("nobody/model:Q4_0", "unknown model 'nobody/model:Q4_0'.*404"),
        (":Q4_0", "unknown model ':Q4_0'"),
        ("./model:Q4_0", "there is no such file or folder"),
    ],
)
def test_a_name_that_leads_to_no_model_says_why(server, name, message):
    server.files = {"pytorch_model.bin": b"weights"}
    with pytest.raises(ValueError, match=message):
        locate(name)


@pytest.mark.parametrize("way", ["offline mode", "no answer"])
def test_the_cache_serves_when_the_hub_does_not(server, monkeypatch, way):
    split = locate(f"{REPOSITORY}:Q8_0")
    server.commit = "b" * 40
    whole = locate(f"{REPOSITORY}:Q4_0")
    server.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", way == "offline mode")
    assert locate(f"{REPOSITORY}:q8_0") == split
    assert locate(f"{REPOSITORY}:Q4_0") == whole
    with pytest.raises(ValueError, match=r"cached copy .* tag 'BF16'; it has Q4_0, Q8_0. The Hub gave"):
        locate(f"{REPOSITORY}:BF16")
    with pytest.raises(ValueError, match="tags are Q4_0, Q8_0"):
        locate(REPOSITORY)
    (split.parents[1] / SPLIT[1]).unlink()
    with pytest.raises(ValueError, match=f"cached copy .* lacks {SPLIT[1]}"):
        locate(f"{REPOSITORY}:Q8_0")


def test_a_split_model_opens_from_the_cache_and_is_downloaded_once(server, tmp_path):
    parts = gguf_parts.write(tmp_path / "model-Q8_0.gguf", 10)
    server.files = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    for _ in range(2):
        assert open_checkpoint(f"{REPOSITORY}:Q8_0").config == open_checkpoint(parts[0]).config
    assert sorted(server.downloads) == list(server.files)


def test_the_command_generates_and_keeps_no_packed_copy(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAXACCEL_CACHE_DIR", str(tmp_path / "cache"))
    settings, tokenizer, tensors = raw_gguf.parts("llama")
    file = tmp_path / "model-Q4_0.gguf"
    raw_gguf.write(file, (settings | tokenizer).items(), tensors)
    server.files = {file.name: file.read_bytes()}
    assert main(["generate", "ab", "--model", f"{REPOSITORY}:q4_0", "--raw", "--max-new-tokens", "2"]) == 0
    assert "2 tokens" in capsys.readouterr().err
    assert not (tmp_path / "cache" / "models").exists()
