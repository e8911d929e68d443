"""A Hugging Face model in this process. It needs the extra `local`."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from counterfoil.chat import templates
from counterfoil.chat.output import ModelError
from counterfoil.config.model import ModelConfig
from counterfoil.util import clock
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject

_DEFAULT_TOKENS = 1024
_SMALL_MODEL = 2_000_000_000


class LocalModel:
    def __init__(self, config: ModelConfig) -> None:
        """This blocks, and may download the model."""
        try:
            import torch
            import transformers
        except ImportError:
            raise _unavailable('[model] local needs the extra: pip install ".[local]".') from None
        self._config = config
        self._template = read_text(Path(config.chat_template)) if config.chat_template else None
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(config.local)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(config.local)
        except (OSError, ValueError, ImportError) as error:
            raise _unavailable(f"[model] local cannot be loaded: {str(error)[:500]}") from None
        if device := torch.accelerator.current_accelerator(check_available=True):
            self._model.to(device)
        elif self._model.num_parameters() < _SMALL_MODEL:
            self._model.float()  # most CPUs are several times slower in 16 bits
        self._worker = ThreadPoolExecutor(1, "counterfoil-model")  # one generation already takes every core
        self._closed = False

    async def stream(self, request: JsonObject) -> AsyncGenerator[JsonObject]:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        head: JsonObject = {"id": clock.new_id("chatcmpl"), "object": "chat.completion.chunk", "model": self._name}
        head |= {"created": int(clock.now().timestamp())}
        work = loop.run_in_executor(
            self._worker,
            self._generate,
            request,
            lambda text: loop.call_soon_threadsafe(pieces.put_nowait, text),
            abandoned,
        )
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            role = {"role": "assistant"}
            while (text := await pieces.get()) is not None:
                yield head | {"choices": [{"index": 0, "delta": role | {"content": text}, "finish_reason": None}]}
                role = {}
            finish_reason, usage = await work
            yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}
            if (request.get("stream_options") or {}).get("include_usage"):
                yield head | {"choices": [], "usage": usage}
        finally:
            abandoned.set()
            work.cancel()

    async def models(self) -> list[JsonObject]:
        return [{"id": self._name}]

    async def close(self) -> None:
        self._closed = True
        self._worker.shutdown(wait=False, cancel_futures=True)

    @property
    def _name(self) -> str:
        name = self._config.local or ""
        return self._config.name or (Path(name).name if Path(name).is_absolute() else name)

    def _generate(
        self, request: JsonObject, emit: Callable[[str], object], abandoned: threading.Event
    ) -> tuple[str, JsonObject]:
        import torch

        options = templates.Sampling.read(request)
        prompt, opening = templates.render(self._tokenizer, self._template, request)
        # The count is of the very tokens that the model gets, tools and all.
        tokens = self._tokenizer(prompt + opening, add_special_tokens=False, return_tensors="pt").to(self._model.device)
        length = tokens["input_ids"].shape[1]
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        if length >= context:
            raise ModelError(
                "context_length_exceeded", f"The prompt has {length} tokens; the model takes {context}.", 400
            )
        most = min(options.max_completion_tokens or options.max_tokens or _DEFAULT_TOKENS, context - length)
        ends = self._model.generation_config.eos_token_id
        end_ids = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        decoder = templates.Decoder(self._tokenizer, end_ids, options.stops, emit)
        if opening:
            emit(opening)

        def should_stop(ids: Any, *_: Any, **__: Any) -> Any:
            decoder.add(int(ids[0, -1]))
            return torch.tensor([decoder.has_ended or abandoned.is_set() or self._closed], device=ids.device)

        if options.seed is not None:
            torch.manual_seed(options.seed)
        self._model.generate(
            **tokens,
            **options.for_generate(),
            max_new_tokens=most,
            stopping_criteria=[should_stop],
            pad_token_id=self._tokenizer.pad_token_id or self._tokenizer.eos_token_id,
        )
        decoder.flush()
        usage = {"prompt_tokens": length, "completion_tokens": decoder.count, "total_tokens": length + decoder.count}
        return "stop" if decoder.has_ended else "length", usage


def _unavailable(message: str) -> ModelError:
    return ModelError("no_model", message, 503)
