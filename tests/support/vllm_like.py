"""An HTTP server with the part of vLLM's API that a run uses, on transformers. vLLM's makers publish no CPU wheel."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class Served:
    def __init__(self, folder):
        self.folder, self.models = folder, {"base": AutoModelForCausalLM.from_pretrained(folder)}
        self.loads_left = 1000  # after which it only says that it has loaded
        self.heeds_temperature = True

    @torch.no_grad()
    def complete(self, asked):
        model, prompt = self.models[asked["model"]], asked["prompt"]
        if "prompt_logprobs" in asked:
            every = model(torch.tensor([prompt])).logits[0].log_softmax(1)
            known = [
                {str(token): {"logprob": float(row[token])}} for row, token in zip(every, prompt[1:], strict=False)
            ]
            return {"choices": [{"index": 0, "prompt_logprobs": [None, *known]}]}
        choices = []
        for index in range(asked["n"]):
            tokens, log_probs, generator = [], [], torch.Generator().manual_seed(asked["seed"] + index)
            while len(tokens) < asked["max_tokens"] and not {*tokens[-1:]} & {*asked["stop_token_ids"]}:
                logits = model(torch.tensor([prompt + tokens])).logits[0, -1]
                tempered = logits / asked["temperature"]
                tokens.append(int(torch.multinomial(tempered.softmax(0), 1, generator=generator)))
                log_probs.append(float((tempered if self.heeds_temperature else logits).log_softmax(0)[tokens[-1]]))
            found = {"token_ids": tokens, "logprobs": {"token_logprobs": log_probs}}
            choices.append({"index": index, "finish_reason": "length", **found})
        return {"choices": choices}

    def answer(self, path, asked):
        if path == "/v1/models":
            return {"data": [{"id": "base", "max_model_len": 64}]}
        if path == "/v1/completions":
            return self.complete(asked)
        if path == "/v1/load_lora_adapter":
            base = AutoModelForCausalLM.from_pretrained(self.folder)
            self.models[asked["lora_name"]] = PeftModel.from_pretrained(base, asked["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.models[asked["lora_name"]]
        elif path == "/collective_rpc" and self.loads_left:
            loaded = AutoModelForCausalLM.from_pretrained(asked["kwargs"]["weights_path"], dtype=torch.float32)
            self.models["base"].load_state_dict(loaded.state_dict())
            self.loads_left -= 1
        return {}


@contextmanager
def serving(folder):
    served = Served(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            content = json.dumps(served.answer(self.path, asked)).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served.key = f"rollout.server=http://127.0.0.1:{server.server_port}"
        yield served
        server.shutdown()
