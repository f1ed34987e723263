"""Plays `vllm serve` 0.31.0 on the stand-in driver: its flags, its memory and its routes.

It refuses to start where vLLM's source does (config/model.py, config/scheduler.py,
v1/worker/utils.py, v1/core/kv_cache_utils.py), and serves only the routes of its model's task. It
computes nothing, and uses nothing of cotenant's.
"""

import argparse
import ctypes
import email
import json
import math
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_MIB = 2**20
_BLOCK_TOKENS = 16
# From vLLM's published memory profiles: what lies outside PyTorch, the most that graphs took, and
# the sampler's bytes for each sequence and word.
_NON_TORCH_MIB, _GRAPHS_MIB, _SAMPLER_BYTES = 140, 400, 38.5
_ROUTES = {
    "generate": ["/v1/chat/completions"],
    # An embedding model also reranks, by the distance of its embeddings.
    "embed": ["/v1/embeddings", "/rerank", "/v1/rerank"],
    "classify": ["/rerank", "/v1/rerank"],
    "transcription": ["/v1/audio/transcriptions"],
}
_TOKEN_S = 0.01


def parse_flags(words):
    parser = argparse.ArgumentParser("vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for name in ("revision", "tokenizer", "served-model-name", "host"):
        parser.add_argument(f"--{name}")
    for name in ("port", "max-model-len", "max-num-seqs", "max-num-batched-tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("enable-prefix-caching", "enable-prompt-tokens-details", "enforce-eager"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)
    parser.add_argument("--gpu-memory-utilization", type=float, required=True)
    parser.add_argument("--kv-cache-memory-bytes", type=int)
    parser.add_argument("--runner", choices=["auto", "generate", "pooling"], default="auto")
    parser.add_argument("--convert", choices=["auto", "none", "embed", "classify"], default="auto")
    return parser.parse_args(words)


class Model:
    """What vLLM makes of a model's files and its flags."""

    def __init__(self, flags):
        self.folder = Path(flags.model)
        if not self.folder.is_absolute():
            name = f"models--{flags.model.replace('/', '--')}"
            self.folder = Path(os.environ["HF_HUB_CACHE"], name, "snapshots", flags.revision)
        self.config = config = self._read("config.json")
        [architecture] = config["architectures"]
        self.is_encoder = not architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
        if config["model_type"] == "whisper":
            self.task = "transcription"
        elif architecture.endswith("ForSequenceClassification"):
            self.task = "classify"
        elif self.is_encoder:
            self.task = "embed"
        elif flags.runner == "pooling" or self._read("modules.json"):
            self.task = "classify" if flags.convert == "classify" else "embed"
        else:
            self.task = "generate"

    @property
    def longest_tokens(self):
        stated = self.config.get("max_target_positions") or self.config["max_position_embeddings"]
        return self._read("sentence_bert_config.json").get("max_seq_length", stated)

    @property
    def weights_bytes(self):
        """The size of the loaded weights, of which those in 32 bits are cast to 16."""
        content = (self.folder / "model.safetensors").read_bytes()
        tensors = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        tensors.pop("__metadata__", None)
        return sum(
            math.prod(each["shape"]) * (2 - ("F8" in each["dtype"])) for each in tensors.values()
        )

    @property
    def block_bytes(self):
        config = self.config
        if self.task == "transcription":
            return _BLOCK_TOKENS * 4 * config["decoder_layers"] * config["d_model"]
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        width = config["num_key_value_heads"] * head
        return _BLOCK_TOKENS * 4 * config["num_hidden_layers"] * width

    def _read(self, name):
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else {}


def check_flags(flags, model):
    step, context = flags.max_num_batched_tokens, flags.max_model_len
    if model.is_encoder and flags.runner == "generate":
        raise ValueError("Embedding models do not support `--runner generate`.")
    if context > model.longest_tokens:
        raise ValueError(f"max_model_len ({context}) is greater than the derived max_model_len")
    if step < context and (model.is_encoder or model.task == "transcription"):
        raise ValueError(f"max_num_batched_tokens ({step}) is smaller than max_model_len")
    if step < max(flags.max_num_seqs, model.config.get("max_source_positions", 0)):
        raise ValueError(f"max_num_batched_tokens ({step}) cannot hold max_num_seqs or one sound")


def take_memory(flags, model):
    """Create a CUDA context and allocate what the server would. Return the KV cache's blocks."""
    cuda, free, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()

    def call(name, *arguments):
        if code := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"CUDA error {code} in {name}")

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), 0)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if free.value < (requested := math.ceil(total.value * flags.gpu_memory_utilization)):
        raise ValueError("Free memory on startup is less than desired GPU memory utilization")
    used = model.weights_bytes + (_NON_TORCH_MIB + _GRAPHS_MIB * (not flags.enforce_eager)) * _MIB
    if model.task in ("generate", "transcription"):
        used += int(_SAMPLER_BYTES * flags.max_num_seqs * model.config["vocab_size"])
    # An encoder has no KV cache, whatever the flags say, and reports one block.
    blocks, cache = 1, 0
    if not model.is_encoder:
        cache = flags.kv_cache_memory_bytes or requested - used
        blocks = cache // model.block_bytes
        # The cache of the sound is reckoned for a whole step, and one block is never used.
        lengths = [flags.max_model_len]
        lengths += [flags.max_num_batched_tokens] * (model.task == "transcription")
        if blocks - 1 < sum(math.ceil(each / _BLOCK_TOKENS) for each in lengths):
            raise ValueError("To serve at least one request, more KV cache is needed")
    call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(used + cache))
    return blocks


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        labels = f'block_size="{_BLOCK_TOKENS}",num_gpu_blocks="{self.server.blocks}"'
        pages = {
            "/health": "",
            "/version": '{"version":"0.31.0"}',
            "/metrics": f"vllm:cache_config_info{{{labels}}} 1.0\n",
        }
        self._answer(200 if self.path in pages else 404, pages.get(self.path, ""))

    def do_POST(self):
        flags, body = self.server.flags, self._body()
        if self.path not in _ROUTES[self.server.task]:
            return self._answer(404, {"detail": "Not Found"})
        if body.get("model") not in (None, flags.served_model_name):
            return self._answer(404, {"error": {"message": "The model does not exist."}})
        if self.path.endswith("/transcriptions"):
            time.sleep(10 * _TOKEN_S)
            return self._answer(200, {"text": "The harbour was quiet."})
        texts = body.get("documents") or body.get("input") or [json.dumps(body["messages"])]
        texts = [texts] if isinstance(texts, str) else texts
        # A word counts as a token.
        lengths = [len(f"{body.get('query', '')} {text}".split()) for text in texts]
        asked = body.get("max_completion_tokens") or body.get("max_tokens") or 0
        if max(lengths) + asked > flags.max_model_len:
            return self._answer(400, {"error": {"message": "It exceeds the context length."}})
        usage = {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths) + asked}
        if "messages" in body:
            return self._complete(body.get("stream"), usage | {"completion_tokens": asked})
        time.sleep(_TOKEN_S * len(texts))
        if "query" in body:
            results = [{"index": at, "relevance_score": 0.5} for at in range(len(texts))]
            return self._answer(200, {"results": results, "usage": usage})
        vector = {"object": "embedding", "embedding": [0.5] * 8}
        data = [vector | {"index": at} for at in range(len(texts))]
        return self._answer(200, {"object": "list", "data": data, "usage": usage})

    def _complete(self, is_streamed, usage):
        count = usage["completion_tokens"]
        if not is_streamed:
            choice = {"index": 0, "message": {"role": "assistant", "content": "word " * count}}
            self._answer(200, {"object": "chat.completion", "choices": [choice], "usage": usage})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        word = {"choices": [{"index": 0, "delta": {"content": "word "}}]}
        chunks = [*[word] * count, {"choices": [], "usage": usage}]
        events = [json.dumps({"object": "chat.completion.chunk", **each}) for each in chunks]
        for text in (*(f"data: {each}\n\n" for each in (*events, "[DONE]")), ""):
            time.sleep(_TOKEN_S * ('"delta"' in text))
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def _body(self):
        content = b""
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                content += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        content += self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (kind := self.headers.get("Content-Type", "")).startswith("multipart/"):
            return json.loads(content)
        form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + content)
        parts = form.get_payload()
        return {
            each.get_param("name", header="Content-Disposition"): each.get_payload()
            for each in parts
        }

    def _answer(self, status, reply):
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def main():
    flags = parse_flags(sys.argv[1:])
    check_flags(flags, model := Model(flags))
    blocks = take_memory(flags, model)
    server = ThreadingHTTPServer((flags.host, flags.port), Handler)
    server.flags, server.task, server.blocks = flags, model.task, blocks
    server.socket.listen(1024)
    print(f"Serving on port {server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
