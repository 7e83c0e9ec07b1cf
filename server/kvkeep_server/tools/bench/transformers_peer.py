"""transformers as a contestant: float32 on a CPU, the stored width on CUDA."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from kvkeep.backends.base import Floats
from kvkeep.models.load import Model
from kvkeep_server.tools.bench.contestant import Trial


class Clock:
    """A streamer for `generate`. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, model: Model, threads: int) -> None:
        self._threads, self._device = threads, model.backend.device
        dtype = torch.float32 if self._device.type == "cpu" else "auto"
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=dtype).to(self._device)

    def _run(self, action: Any, tokens: Sequence[list[int]], **options: Any) -> Any:
        inputs, before = torch.tensor(tokens, device=self._device), torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode():
                return action(inputs, attention_mask=torch.ones_like(inputs), **options)
        finally:
            torch.set_num_threads(before)

    def _times(self, prompts: Sequence[list[int]], count: int) -> list[float]:
        clock, plain = Clock(), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        self._run(self._model.generate, prompts, max_new_tokens=count, streamer=clock, **plain)
        return clock.times

    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        def trial() -> float:
            _, first, *rest = self._times(prompts, count + 1)
            return len(rest) * len(prompts) / (rest[-1] - first)

        return trial

    def reading(self, prompt: list[int]) -> Trial:
        def trial() -> float:
            began, ended = self._times([prompt], 1)
            return len(prompt) / (ended - began)

        return trial

    def logits(self, tokens: list[int]) -> Floats:
        return self._run(self._model, [tokens]).logits[0, :-1].float().cpu().numpy()


def build() -> str:
    return f"transformers {transformers.__version__}, torch {torch.__version__}"
