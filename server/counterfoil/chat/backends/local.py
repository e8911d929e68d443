"""A Hugging Face model in this process, which speaks Chat Completions. It needs the extra `local`."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from counterfoil.catalog.schemas import properties, required
from counterfoil.chat.dialects.chat_completions.dialect import function_name, read_tool_choice
from counterfoil.chat.events import ModelError, ModelRequest, read_arguments
from counterfoil.chat.request import ToolChoice
from counterfoil.config.model import ModelConfig
from counterfoil.util import clock
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import explain

DEFAULT_MAX_TOKENS = 1024
DEFAULT_CONTEXT_TOKENS = 1 << 20
SMALL_MODEL_PARAMETERS = 2_000_000_000
MAX_TOKENS_PER_CHARACTER = 8


class LocalModel:
    """Implements `Backend`."""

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
        device = torch.accelerator.current_accelerator(check_available=True)
        if device:
            self._model.to(device)
        elif self._model.num_parameters() < SMALL_MODEL_PARAMETERS:
            self._model.float()  # Most CPUs are several times slower in 16 bits.
        self._worker = ThreadPoolExecutor(1, "counterfoil-model")  # One generation already takes every core.
        self._closed = False

    async def stream(self, request: ModelRequest) -> AsyncGenerator[JsonObject]:
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        head: JsonObject = {
            "id": clock.new_id("chatcmpl"),
            "object": "chat.completion.chunk",
            "model": self._name,
            "created": int(clock.now().timestamp()),
        }

        def emit(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        work = loop.run_in_executor(self._worker, self._generate, request.body, emit, abandoned)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            role = {"role": "assistant"}
            while (text := await pieces.get()) is not None:
                yield head | {"choices": [{"index": 0, "delta": role | {"content": text}, "finish_reason": None}]}
                role = {}
            finish_reason, usage = await work
            yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}
            if (request.body.get("stream_options") or {}).get("include_usage"):
                yield head | {"choices": [], "usage": usage}
        finally:
            abandoned.set()
            work.cancel()

    async def post(self, request: ModelRequest) -> JsonObject:
        raise ModelError("not_found", f"A local model has no {request.path}.", 404)

    async def models(self) -> list[JsonObject]:
        return [{"id": self._name}]

    async def close(self) -> None:
        self._closed = True
        self._worker.shutdown(wait=False, cancel_futures=True)

    @property
    def _name(self) -> str:
        if self._config.name:
            return self._config.name
        name = self._config.local or ""
        return Path(name).name if Path(name).is_absolute() else name

    def _generate(
        self, request: JsonObject, emit: Callable[[str], object], abandoned: threading.Event
    ) -> tuple[str, JsonObject]:
        """Runs in the worker thread. Returns the finish reason and the usage."""
        import torch

        options = Sampling.read(request)
        prompt, opening = _render(self._tokenizer, self._template, request)
        tokens = self._tokenizer(prompt + opening, add_special_tokens=False, return_tensors="pt").to(self._model.device)
        length = tokens["input_ids"].shape[1]
        text_config = self._model.config.get_text_config()
        context = getattr(text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT_TOKENS
        if length >= context:
            message = f"The prompt has {length} tokens; the model takes {context}."
            raise ModelError("context_length_exceeded", message, 400)
        wanted_tokens = options.max_completion_tokens or options.max_tokens or DEFAULT_MAX_TOKENS

        ends = self._model.generation_config.eos_token_id
        end_ids = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        decoder = Decoder(self._tokenizer, end_ids, options.stops, emit)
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
            max_new_tokens=min(wanted_tokens, context - length),
            stopping_criteria=[should_stop],
            pad_token_id=self._tokenizer.pad_token_id or self._tokenizer.eos_token_id,
        )
        decoder.flush()
        usage = {"prompt_tokens": length, "completion_tokens": decoder.count, "total_tokens": length + decoder.count}
        finish_reason = "stop" if decoder.has_ended else "length"
        return finish_reason, usage


def _unavailable(message: str) -> ModelError:
    return ModelError("no_model", message, 503)


class Sampling(BaseModel):
    """The request's fields that control generation."""

    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None
    n: int | None = Field(default=None, ge=1, le=1)

    @classmethod
    def read(cls, request: JsonObject) -> Self:
        try:
            return cls.model_validate(request)
        except ValidationError as error:
            raise ModelError("invalid_request", explain(error), 400) from None

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    def for_generate(self) -> JsonObject:
        """What is not given is left to the model's own settings."""
        if self.temperature == 0:
            return {"do_sample": False}
        given = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if given:
            given["do_sample"] = True
        return given


def _render(tokenizer: Any, template: str | None, request: JsonObject) -> tuple[str, str]:
    """The prompt, and the start of the reply where a call is forced."""
    choice = read_tool_choice(request.get("tool_choice"))
    tools = request.get("tools") or None
    if tools and choice.allowed is not None:  # A template has no other way to say which tools are allowed.
        tools = [tool for tool in tools if function_name(tool) in choice.allowed] or None
    if not (template or tokenizer.chat_template):
        raise ModelError("invalid_template", "This model has no chat template. Give one as [model] chat_template.", 400)

    def apply(tools: Any) -> str:
        try:
            messages = [_for_template(message) for message in request["messages"]]
            options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
            return str(tokenizer.apply_chat_template(messages, tools=tools, **options))
        except Exception as error:  # A template can raise anything.
            raise ModelError("invalid_template", f"The chat template refuses these messages: {error}", 400) from None

    prompt = apply(tools)
    if tools and prompt == apply(None):
        raise ModelError(
            "template_ignores_tools",
            "This model's chat template ignores tools, so the model would never see them. "
            "Choose a model that was trained to call tools, or give [model] chat_template a file that shows them.",
            400,
        )
    return prompt, _opening(prompt, choice, tools or [])


def _opening(prompt: str, choice: ToolChoice, tools: list[JsonObject]) -> str:
    """A call is forced by starting it, in the format that the template has taught."""
    name = choice.tool
    if choice.mode != "required" or prompt.rstrip().endswith("<think>"):
        return ""
    if "<function=" in prompt:
        return f"<tool_call>\n<function={name}>\n" if name else "<tool_call>\n<function="
    if "<tool_call>" in prompt and name:
        return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments":{_first_argument(name, tools)}'
    if "<tool_call>" in prompt:
        return '<tool_call>\n{"name": "'
    return "[TOOL_CALLS]" if "[AVAILABLE_TOOLS]" in prompt else ""


def _first_argument(name: str, tools: list[JsonObject]) -> str:
    """The start of the tool's first required argument, so that the model cannot leave the arguments empty."""
    tool = next((tool for tool in tools if function_name(tool) == name), None)
    if not tool:
        return ""
    schema = tool["function"].get("parameters") or {}
    key = next(iter(required(schema)), None)
    if key is None:
        return ""
    declared = properties(schema).get(key)
    quote = ' "' if isinstance(declared, dict) and declared.get("type") == "string" else ""
    return f" {{{json.dumps(key)}:{quote}"


def _for_template(message: JsonObject) -> JsonObject:
    """Templates want text for content, and objects for arguments."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise ValueError("a local model takes only text")
        content = "\n".join(part["text"] for part in content)
    role = "system" if message["role"] == "developer" else message["role"]
    converted: JsonObject = message | {"role": role, "content": content}
    calls = converted.pop("tool_calls", None)
    if calls:
        converted["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return converted


def _with_parsed_arguments(call: JsonObject) -> JsonObject:
    arguments = read_arguments(call["function"].get("arguments")) or {}
    return call | {"function": call["function"] | {"arguments": arguments}}


class Decoder:
    """Turns tokens into text as they come. Special tokens stay, since call markers are among them."""

    def __init__(
        self, tokenizer: Any, end_ids: Collection[int], stops: list[str], emit: Callable[[str], object]
    ) -> None:
        self.count = 0
        self.has_ended = False
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._stops = stops
        self._emit = emit
        self._context: list[int] = []  # A token's leading space depends on the token before it.
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> None:
        self.count += 1
        if token in self._end_ids:
            self.has_ended = True
            return
        self._pending.append(token)
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        is_part_of_character = after.endswith("\ufffd") and len(self._pending) < MAX_TOKENS_PER_CHARACTER
        if is_part_of_character:
            return
        self._held += after[len(before) :]
        self._context = self._pending
        self._pending = []

        stop_positions = [self._held.find(stop) for stop in self._stops if stop in self._held]
        if stop_positions:
            self._held = self._held[: min(stop_positions)]
            self.has_ended = True
        # The end of the text is held back, since it may be the start of a stop sequence.
        longest_stop = max(map(len, self._stops), default=1)
        self._release(len(self._held) - longest_stop + 1)

    def flush(self) -> None:
        self._release(len(self._held))

    def _release(self, length: int) -> None:
        if length > 0:
            self._emit(self._held[:length])
            self._held = self._held[length:]
