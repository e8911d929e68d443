"""What a server's command line shows."""

import re
from itertools import pairwise

from counterfoil.util.jsontext import JsonObject

_OUR_BRIDGE = re.compile(r"(?:^|[\s/\\])counterfoil(?:_admin|\.exe|[@:=]\S+)?\s+stdio(?!\S)")
_SHELL = re.compile(r"(?:.*[/\\])?(?:(?:a|ba|da|fi|k|z)?sh|pwsh|powershell)(?:\.exe)?")
_INTERPRETER = re.compile(r"(?:.*[/\\])?(?:node|bun|perl|php|ruby|python[\d.]*)(?:\.exe)?")


def starts_this_gateway(words: list[str]) -> bool:
    return bool(_OUR_BRIDGE.search(" ".join(words)))


def script_position(words: list[str]) -> int | None:
    """The position of the script in `sh -c SCRIPT` or `node -e SCRIPT`, even behind `docker run` or `env`."""
    after_shell = False
    for index, (word, option) in enumerate(pairwise(words)):
        after_shell = after_shell or bool(_SHELL.fullmatch(word))
        if after_shell and re.fullmatch(r"-[a-z]*c|--?[cC]ommand", option):
            return index + 2
        if _INTERPRETER.fullmatch(word) and option in ("-c", "-e", "-r", "--eval"):
            return index + 2
    return None


def behind_bridge(words: list[str]) -> JsonObject | None:
    """The server behind `npx mcp-remote URL --header ...`, where we can reach it ourselves."""
    if not any(word.partition("@")[0] == "mcp-remote" for word in words):
        return None
    url = next((word for word in words if word.startswith(("http://", "https://"))), None)
    options = list(pairwise(words))
    pairs = [value.partition(":") for option, value in options if option == "--header"]
    if not url or (not pairs and url.startswith("https://")):
        return None  # the bridge may be there to sign in through a browser
    transport = "sse" if ("--transport", "sse-only") in options else None
    return {"url": url, "headers": {key.strip(): value.strip() for key, _, value in pairs}, "transport": transport}
