"""Runs a source's program, and makes sure that nothing it started outlives it or the gateway."""

import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import Process
from mcp.client.stdio import get_default_environment
from mcp.os.posix.utilities import terminate_posix_process_tree

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import Disconnected

_GRACE_SECONDS = 2

# Ends the program's process group once the gateway has gone. It waits on a pipe that only the gateway holds, so it
# wakes even if the gateway is killed outright.
_WATCHDOG = 'read -r _; sleep 2; kill -s TERM -- "-$1" || exit; sleep 2; kill -s KILL -- "-$1"'


def child_environment(config: SourceConfig) -> dict[str, str]:
    environment = get_default_environment()
    # Last on the path, so that a server installed beside the gateway is found.
    environment["PATH"] = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return environment | config.env


def why_unstartable(config: SourceConfig) -> str | None:
    if config.cwd and not os.path.isdir(config.cwd):  # noqa: PTH112 (pathlib raises for a folder that is out of reach)
        return f"its folder {config.cwd} does not exist. Correct `cwd`"
    if config.command and not shutil.which(config.command, path=child_environment(config)["PATH"]):
        if " " in config.command and not config.args:
            return f"the command '{config.command}' was not found. Put the program in `command` and the rest in `args`"
        return f"the command '{config.command}' was not found or is not executable. Install it, or give its full path"
    return None


@asynccontextmanager
async def run_child(config: SourceConfig) -> AsyncIterator[Process]:
    reason = await anyio.to_thread.run_sync(why_unstartable, config)
    if reason:
        raise Disconnected(reason)
    with anyio.CancelScope(shield=True):
        process = await _start(config)
    watchdog = None
    try:
        with anyio.CancelScope(shield=True):
            watchdog = await anyio.open_process(
                ["/bin/sh", "-c", _WATCHDOG, "counterfoil-watchdog", str(process.pid)],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process)
            if watchdog:
                with suppress(ProcessLookupError):
                    watchdog.kill()
                await watchdog.aclose()


async def _start(config: SourceConfig) -> Process:
    words = [str(config.command), *config.args]
    try:
        return await anyio.open_process(words, env=child_environment(config), cwd=config.cwd, start_new_session=True)
    except FileNotFoundError:  # The command itself was found a moment ago.
        raise Disconnected(f"the interpreter that '{config.command}' names in its first line was not found") from None
    except OSError as error:
        raise Disconnected(f"the command '{config.command}' cannot be started: {error.strerror}") from None


async def exited(process: Process, poll_seconds: float) -> int:
    """Polls, because `wait` also waits for pipes that a grandchild may hold open."""
    while process.returncode is None:  # noqa: ASYNC110
        await anyio.sleep(poll_seconds)
    return process.returncode


async def _stop(process: Process) -> None:
    assert process.stdin
    with anyio.move_on_after(_GRACE_SECONDS), suppress(OSError, anyio.BrokenResourceError):
        await process.stdin.aclose()
        await exited(process, 0.01)
    # The whole group, even after a clean exit: npx and uvx leave grandchildren.
    await terminate_posix_process_tree(process, _GRACE_SECONDS)
    with anyio.move_on_after(_GRACE_SECONDS), suppress(OSError):
        await process.aclose()
