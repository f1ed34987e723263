"""Made-up models, whose weights are only headers, in folders and on a stand-in for the hub.

The stand-in answers as the hub's own client expects the real hub to (`hf_raise_for_status`).
"""

import json
import math
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT, OTHER_COMMIT = "a1" * 20, "b2" * 20
_BYTES = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1}


def safetensors(tensors):
    """Return the header of a file with these tensors, given as {name: (dtype, *shape)}."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        end = offset + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def decoder_config(layers=4, hidden=1024, heads=16, kv_heads=4, inner=4096, vocab=32768, **more):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        **more,
    }


def plain(name, rows, columns):
    return {f"{name}.weight": ("BF16", rows, columns)}


def decoder_tensors(config, linear=plain, feed_forward=True):
    """Return a Llama-like model's tensors. `linear` gives those that store one matrix."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {f"self_attn.{each}_proj": (keys, hidden) for each in "kv"}
    if feed_forward:
        shapes |= {f"mlp.{each}_proj": (inner, hidden) for each in ("gate", "up")}
        shapes["mlp.down_proj"] = (hidden, inner)
    tensors = plain("model.embed_tokens", config["vocab_size"], hidden)
    tensors |= plain("lm_head", config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in shapes.items():
            tensors |= linear(f"model.layers.{layer}.{name}", *shape)
    return tensors


def model_files(config=None, tensors=None, **others):
    """Return a model's files as bytes by name. By default it is a small chat model."""
    config = config or decoder_config()
    files = {
        "config.json": config,
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
        "model.safetensors": safetensors(decoder_tensors(config) if tensors is None else tensors),
        **others,
    }
    return {
        name: content if isinstance(content, bytes) else json.dumps(content).encode()
        for name, content in files.items()
        if content is not None
    }


def write_model(folder, files):
    """Write a model's files, and return the folder's path as text."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


class Hub(ThreadingHTTPServer):
    """A hub on loopback. `requests` lists the path and the headers of each request."""

    token = "hf_rightToken"
    ignores_ranges = False
    fails_with = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.requests = {}, []

    def add(self, model, files, tag=None, access="public", refs=None):
        """Serve a model that is public, gated or private, under its id in any letter case."""
        refs = refs or {"main": COMMIT}
        self.models[model.lower()] = {
            "id": model, "files": files, "tag": tag, "access": access, "refs": refs
        }  # fmt: skip


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, token = self.server, self.headers.get("Authorization")
        hub.requests.append((self.path, dict(self.headers)))
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?", self.path)
        asked = api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        model = asked and hub.models.get(asked[1].lower())
        if hub.fails_with:
            return self._reply(hub.fails_with, b"<html>Sorry</html>")
        if token and token != f"Bearer {hub.token}":
            return self._reply(401, X_Error_Message="Invalid credentials in Authorization header")
        if not model or (model["access"] == "private" and not token):
            return self._reply(404, X_Error_Code="RepoNotFound") if token else self._reply(401)
        revision = unquote(asked[2] or "main")
        if (commit := model["refs"].get(revision, revision)) not in model["refs"].values():
            return self._reply(404, X_Error_Code="RevisionNotFound")
        if api:
            info = {"id": model["id"], "sha": commit, "pipeline_tag": model["tag"]}
            info["siblings"] = [{"rfilename": name} for name in model["files"]]
            return self._reply(200, json.dumps(info).encode())
        if model["access"] == "gated" and not token:
            return self._reply(401, X_Error_Code="GatedRepo")
        content = model["files"][unquote(asked[3])]
        if not (part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))):
            return self._reply(200, content)
        if not hub.ignores_ranges:
            return self._reply(206, content[: int(part[1]) + 1])
        self._reply(200, content)
        with suppress(OSError):  # The weights go on until the client hangs up.
            while True:
                self.wfile.write(bytes(2**16))
        return None

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch, cache):
    """Yield a hub that this process asks in place of the real one, with empty caches."""
    from huggingface_hub import constants

    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache / "downloads"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
