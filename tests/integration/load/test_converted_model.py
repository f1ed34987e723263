"""The demo's model, converted to GGUF, in the real llama.cpp server."""

import httpx

from cotenant.stack.pod_software import MODEL_FILE, obtain_pod_software
from cotenant.stack.processes import Daemon, free_port


def test_the_converted_model_answers_a_simple_question(tmp_path):
    software, port, server = obtain_pod_software(), free_port(), Daemon("llama", tmp_path)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_ready():
        try:
            return http.get("/health").is_success
        except httpx.ConnectError:
            return False

    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--offline"]
    server.start([software.llama_server, "--model", software.model_folder / MODEL_FILE, *options])
    try:
        server.wait_until(is_ready, timeout_s=120)
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [question], "temperature": 0, "max_tokens": 12}
        answer = http.post("/v1/chat/completions", json=body).json()
    finally:
        server.stop()
    assert "Paris" in answer["choices"][0]["message"]["content"]
