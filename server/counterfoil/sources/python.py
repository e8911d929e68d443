"""A source that is a Python module with functions marked `@counterfoil.tool`."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import logging
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio
from mcp import types
from mcp.server.mcpserver.exceptions import ToolError as SdkToolError
from mcp.server.mcpserver.utilities.func_metadata import func_metadata
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.decorator import Mark, ToolError, mark_of
from counterfoil.sources.base import Connection, Disconnected, Dispatch, NoAnswer, NotSent, wire_form
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import explain
from counterfoil.util.values import error_result

log = logging.getLogger(__name__)
_THREADS = 32


@asynccontextmanager
async def connect_python(_name: str, config: SourceConfig, *_callbacks: object) -> AsyncIterator[Connection]:
    functions = await anyio.to_thread.run_sync(_load, config, abandon_on_cancel=True)
    yield PythonConnection(functions)


def why_unstartable(config: SourceConfig) -> str | None:
    target = str(config.python)
    if target.endswith(".py") and not Path(target).is_file():
        return f"the file {target} does not exist. Correct `python`"
    return None


class _Function:
    def __init__(self, function: Callable[..., Any], mark: Mark) -> None:
        self.function = function
        self.signature = func_metadata(function, structured_output=False)
        schema = self.signature.arg_model.model_json_schema(by_alias=True) | {"additionalProperties": False}
        del schema["title"]
        definition = {"name": mark.name, "description": inspect.getdoc(function) or "", "inputSchema": schema}
        self.offer = Offer(definition, mark.policy)


class PythonConnection(Connection):
    def __init__(self, functions: dict[str, _Function]) -> None:
        self._functions = functions
        self._running: set[asyncio.Task[JsonObject | str]] = set()
        self._threads = anyio.CapacityLimiter(_THREADS)  # Its own, so that a slow function starves nothing else.

    async def list_tools(self) -> list[Offer]:
        return [function.offer for function in self._functions.values()]

    async def call(self, dispatch: Dispatch) -> JsonObject:
        target = self._functions.get(dispatch.name)
        if not target:
            raise NotSent("its module no longer has this function")
        try:
            keywords = target.signature.arg_model.model_validate(dispatch.arguments).model_dump_one_level()
        except ValidationError as error:
            return error_result(f"Invalid arguments: {explain(error)}")
        # Its own task: a timeout must not stop a function between two of its writes.
        task = asyncio.create_task(self._run(dispatch.name, partial(target.function, **keywords)))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        result = await asyncio.shield(task)
        if isinstance(result, str):
            raise NoAnswer(f"the function raised {result}; see the gateway's log")
        return result

    async def _run(self, name: str, function: Callable[[], Any]) -> JsonObject | str:
        """The result, or the name of what was raised."""
        try:
            if inspect.iscoroutinefunction(function):
                value = function()
            else:
                value = await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=self._threads)
            if inspect.isawaitable(value):
                value = await value
            return _as_result(value)
        except (ToolError, SdkToolError) as error:
            return error_result(jsontext.scrub_text(str(error)))
        except BaseException as error:  # This includes SystemExit and a stray CancelledError.
            log.exception("The function %s raised.", name)
            return type(error).__name__


def _as_result(value: Any) -> JsonObject:
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise TypeError("a tool must return its result; a generator's body has not even run")
    if isinstance(value, types.CallToolResult):
        return dict(jsontext.scrub(wire_form(value)))
    # Scrubbed before, because pydantic cannot convert a lone surrogate in a key, and after, for those inside objects.
    plain = to_jsonable_python(jsontext.scrub(value), fallback=str, bytes_mode="base64", inf_nan_mode="null")
    plain = jsontext.scrub(plain)
    text = plain if isinstance(plain, str) else jsontext.dumps(plain)
    content = [] if value is None else [{"type": "text", "text": text}]
    result: JsonObject = {"content": content, "isError": False}
    if isinstance(plain, dict):
        result["structuredContent"] = plain
    return result


def _load(config: SourceConfig) -> dict[str, _Function]:
    target = str(config.python)
    functions: dict[str, _Function] = {}
    try:
        module = _import(target, str(config.cwd))
        for candidate in list(vars(module).values()):
            mark = mark_of(candidate)
            if not mark:
                continue
            if mark.name in functions and functions[mark.name].function is not candidate:
                raise ValueError(f"two functions are both called {mark.name}")
            functions[mark.name] = _Function(candidate, mark)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == target]
        where = f" at line {frames[-1].lineno}" if frames else ""
        raise Disconnected(f"loading {target} failed{where}: {type(error).__name__}: {error}") from error
    if not functions:
        raise Disconnected(f"{target} has no function marked @counterfoil.tool")
    return functions


def _import(target: str, config_folder: str) -> ModuleType:
    is_file = target.endswith(".py")
    folder = str(Path(target).parent) if is_file else config_folder
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    if not is_file:
        return importlib.import_module(target)
    # Named by its path, since two sources may each have a tools.py.
    name = f"counterfoil_source_{hashlib.sha256(target.encode()).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, target)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
