"""Samples from a vLLM server, which gets the run's weights through the run's folder."""

import json
import math
import secrets
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from trainyard.errors import RunFailed
from trainyard.host import vllm
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder
from trainyard_plugins.base.generation import Completion, Decoding, Request
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.data.source import Preparation
from trainyard_plugins.rollouts.served_weights import sends_adapter, write_weights
from trainyard_plugins.rollouts.waiting import together

REQUESTS = 64  # at a time, from one rank
SLOWEST_TOKEN_SECONDS = 1.0
WITNESS_TOKENS, WITNESS_CHANGE = 32, 1e-3
# The server would take what is not stated from the model's generation_config.json.
_PLAIN = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}


class ServerSampler:
    def __init__(self, plan: Plan, mesh: Mesh, preparation: Preparation, predict: Callable[..., list[Any]]) -> None:
        assert preparation.folder is not None and plan.config.rollout.server is not None
        self.plan, self.ranks, self.weights, self.predict = plan, mesh.host_world, preparation.weights, predict
        self.url, self.root = plan.config.rollout.server, RunFolder(preparation.folder).served
        self.seconds = plan.longest_silence + SLOWEST_TOKEN_SECONDS * plan.config.rollout.max_tokens
        self.base = self.model = together(lambda: vllm.base_model(self.url)["id"], "asking the server", self.ranks)
        self.is_current = False  # the server has the weights as they are now
        self.witness: list[int] = []
        self.witnessed: tuple[torch.Tensor, list[float]] | None = None  # by the trainer and by the server

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        if not self.is_current:
            self._send_weights()
            self._see_them_arrive(requests)
            self.is_current = True

        def all_completions() -> list[list[Completion]]:
            with ThreadPoolExecutor(REQUESTS) as pool:
                return list(pool.map(partial(self._completions, decoding), requests))

        return together(all_completions, "waiting for rollout.server", self.ranks)

    def _call(self, path: str, body: dict[str, Any]) -> bytes:
        return vllm.call(self.url, path, body, self.seconds)

    def _choices(self, **asked: Any) -> list[dict[str, Any]]:
        answer = json.loads(self._call("/v1/completions", {"model": self.model, **_PLAIN, **asked}))
        return sorted(answer["choices"], key=lambda choice: choice["index"])

    def _completions(self, decoding: Decoding, request: Request) -> list[Completion]:
        """vLLM gives the completions of one request consecutive seeds, as ours are."""
        choices = self._choices(
            prompt=request.prompt,
            n=len(request.seeds),
            seed=request.seeds[0],
            max_tokens=request.max_tokens,
            temperature=decoding.temperature,
            stop_token_ids=sorted(decoding.stops),
            logprobs=0,
            return_token_ids=True,
        )
        completions = []
        for choice in choices:
            if choice["finish_reason"] not in ("stop", "length") or not choice.get("token_ids"):
                raise RunFailed(
                    f"rollout.server gave no whole completion as token ids; it ended with {choice['finish_reason']}. "
                    "See its log, and resume. It must be vLLM 0.11 or newer."
                )
            log_probs = [math.nan if value is None else value for value in choice["logprobs"]["token_logprobs"]]
            completions.append(Completion(choice["token_ids"], log_probs))
        return completions

    def _send_weights(self) -> None:
        """Each adapter has a new name, so that nothing which the server has cached for an earlier one is used."""
        name = self.ranks.gather(f"trainyard-{secrets.token_hex(6)}")[0]
        folder, is_adapter = self.root / name, sends_adapter(self.plan)

        def load() -> None:
            if is_adapter:
                self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            else:
                self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
                self._call("/reset_prefix_cache", {})

        self.close()
        write_weights(self.plan, self.weights, folder, self.ranks)
        together(load if self.ranks.rank == 0 else bool, "waiting for the server to load weights", self.ranks)
        self.model = name if is_adapter else self.base

    def _see_them_arrive(self, requests: Sequence[Request]) -> None:
        """One update may change less than half precision rounds. But then the server's numbers still change."""
        if not self.witness:
            self.witness = (self.ranks.gather(requests[0].prompt if requests else [])[0] * 2)[-WITNESS_TOKENS:]
        tokens = torch.tensor([self.witness])
        batch = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}
        batch["position_ids"] = torch.arange(tokens.shape[1] - 1)[None]
        (trained,) = self.predict([batch], lambda prediction, batch: prediction.label_log_probs(batch))

        def ask() -> list[float]:
            (choice,) = self._choices(prompt=self.witness, max_tokens=1, temperature=0, prompt_logprobs=0)
            places = zip(self.witness[1:], choice["prompt_logprobs"][1:], strict=True)
            return [place[str(token)]["logprob"] for token, place in places]

        served = together(ask if self.ranks.rank == 0 else list, "waiting for rollout.server", self.ranks)
        before, self.witnessed = self.witnessed, (trained, served)
        has_moved = before and float((trained - before[0]).abs().mean()) > WITNESS_CHANGE
        if self.ranks.any(bool(has_moved and served and before and served == before[1])):
            raise RunFailed(
                "The new weights have not reached rollout.server: it said that it had loaded them, and gives the very "
                "numbers that it gave before. See its log, and that it is one server with no proxy between."
            )

    def close(self) -> None:
        """Takes the last adapter off the server, and the last weights off the disk."""
        if self.ranks.rank == 0:
            if self.model != self.base:
                with suppress(RunFailed):  # it may have been restarted
                    self._call("/v1/unload_lora_adapter", {"lora_name": self.model})
            shutil.rmtree(self.root, ignore_errors=True)
        self.model = self.base
