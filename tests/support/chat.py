"""A chat model for the loopback endpoints: it counts tokens, keeps a bill, and may have a quota."""

import json
import threading
import time

from tests.support.endpoints import Reply
from tests.support.harness import changed

PRICE = {"input_per_million": 1, "output_per_million": 4}


def completion(content, finish_reason="stop", tokens=(10, 3), **message):
    message = {"role": "assistant", "content": content, **message}
    usage = {
        "prompt_tokens": tokens[0],
        "completion_tokens": tokens[1],
        "total_tokens": sum(tokens),
    }
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def prompt_of(request):
    return request.json["messages"][-1]["content"]


def triage(request):
    """An answer for configs/triage.yaml."""
    category = "billing" if "invoice" in prompt_of(request) else "bug"
    return completion(json.dumps({"category": category, "urgency": 2}))


class ChatModel:
    """An endpoint's `answer`. A token is a word, and the reply is the prompt's first words."""

    def __init__(self, latency=0, window=None, counts_max_tokens=False, headers=False):
        self.latency, self.window, self.headers = latency, window, headers
        self.counts_max_tokens = counts_max_tokens
        self.bill, self.refused = 0, 0
        self.accepted = []
        """The time of each call, its prompt, and what it took from the quota."""
        self._lock = threading.Lock()

    def __call__(self, request):
        prompt = prompt_of(request)
        words = prompt.split()
        reply = words[: 5 + len(words) % 40]
        tokens = len(words) + 8, len(reply)
        taken = tokens[0] + (request.json["max_tokens"] if self.counts_max_tokens else tokens[1])
        with self._lock:
            if self.window and self.window.take(taken, time.monotonic()):
                self.refused += 1
                return Reply(429, {"error": {"code": "rate_limit_exceeded", "type": "tokens"}})
            self.bill += (tokens[0] * 1 + tokens[1] * 4) / 1e6
            self.accepted.append((time.monotonic(), prompt, taken))
        time.sleep(self.latency)
        headers = {"x-ratelimit-limit-tokens": round(60 * self.window.rate)} if self.headers else {}
        return Reply(200, completion(" ".join(reply), tokens=tokens), headers)


def chat_job(server, base, **settings):
    """A job over the records in `base`/in, whose prompt is their `body`."""
    backend = server.backend
    if backend["type"] == "http":
        backend = {"type": "openai", "url": f"{server.url}/v1"}
    backend |= {"model": "triage", "prompt": "{{ body }}", "max_tokens": 100}
    job = server.job(base, backend=backend) | {"task": "generate"}
    return changed(job, **settings)
