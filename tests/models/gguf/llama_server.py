"""llama.cpp's server on loopback, with one thread."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
"""By default it rounds keys and values to float16."""


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, **request):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("POST" if request else "GET", path, json.dumps(request) if request else None)
            response = connection.getresponse()
            answer = json.loads(response.read())
        if response.status != 200:
            raise ConnectionError(answer)
        return answer

    def ids(self, text, add_special=False):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def log_probabilities(self, ids, vocabulary_size):
        """Of the token after `ids`. The server gives no logits, and these are the logits less a constant."""
        # It answers only for a token that is whole text, so the draw is held to one. The probabilities come before.
        answer = self.ask(
            "/completion", prompt=ids, n_predict=1, n_probs=vocabulary_size, cache_prompt=False, grammar='root ::= "a"'
        )
        by_id = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
        return np.array([by_id[token_id] for token_id in range(vocabulary_size)])


@contextmanager
def serving(path, *options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    sizes = ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--no-warmup", "--fit", "off"]
    log = path.with_suffix(".log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["llama-server", "--model", path, *address, *sizes, *options], stdout=output, stderr=output
        )
    try:
        server = Server(port)
        deadline = time.monotonic() + 120
        while not _is_ready(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-1500:]
            time.sleep(0.05)
        yield server
    finally:
        process.kill()
        process.wait()


def _is_ready(server):
    try:
        return server.ask("/health")["status"] == "ok"
    except ConnectionError:
        return False
