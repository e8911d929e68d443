"""The format of an audit bundle: a period of the ledger as JSON Lines, which can be checked with only the public keys.

| `type`                         | The line holds                                                                 |
|--------------------------------|--------------------------------------------------------------------------------|
| `header`                       | The period, and the size and head of the chain before its first record         |
| `call`, `decision` or `change` | A record, with its ledger entry                                                |
| `link`                         | Only the entry of a record from outside the period, which the chain needs      |
| `checkpoint`                   | A head of the chain, as it was signed at the time                              |
| `open`                         | An action that had started, but not ended, by the end of the period            |
| `end`                          | The signature, over the period, the chain's head and every line before it      |

An export that fails once its download has begun ends with an `error` line, in place of the signature.

Each line also has its bundle's id, its number and a checksum. Those prove nothing, but they tell which line is wrong.
Digests are of values and not of bytes, so line ends, spacing and the order of keys do not matter.
"""

import json

from counterfoil.receipts.digest import digest
from counterfoil.util.jsontext import JsonObject

FORMAT = "counterfoil-audit-bundle"
VERSION = 1
ENTRY_FIELDS = ("position", "kind", "record", "digest", "body_digest")
NO_LINES = "0" * 64


def checksum(line: JsonObject) -> str:
    return digest({name: value for name, value in line.items() if name != "sha256"})


def with_line(lines_digest: str, line: JsonObject) -> str:
    """The digest of all lines so far, once this one is among them."""
    return digest([lines_digest, line["sha256"]])


def as_text(line: JsonObject) -> str:
    """In ASCII, which survives an editor that guesses at the encoding."""
    return json.dumps(line, separators=(",", ":")) + "\n"
