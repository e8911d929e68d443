"""How often tool search has the right tool among its first five, and what it costs.

Usage: tool_search.py FOLDER [--only tuning|held-out] [--misses]
FOLDER has the OpenAPI documents that tool_requests.txt names, such as asana.yaml or asana.yaml.gz.
"""

import argparse
import gzip
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

from counterfoil.config.model import SourceConfig
from counterfoil.search.ranking import ToolIndex
from counterfoil.sources.openapi.document import parse_document
from counterfoil.sources.openapi.operations import read_api

HELD_OUT = 30


def read_tools(folder, document):
    path = next(folder.glob(f"{document}.*"))
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    api = read_api(parse_document(data, path.name, None), SourceConfig(openapi=str(path)), "http://127.0.0.1")
    return [operation.offer.definition for operation in api.operations.values()]


def read_requests():
    lines = Path(__file__).with_name("tool_requests.txt").read_text().splitlines()
    rows = [line.split(" | ") for line in lines if not line.startswith("#")]
    requests = [(document, set(right.split()), request) for document, right, request, *_ in rows]
    shortened = [(document, set(right.split()), short) for document, right, _, short in rows[-HELD_OUT:]]
    return {
        "tuning": requests[: -2 * HELD_OUT],
        "held-out, for random tools": requests[-2 * HELD_OUT : -HELD_OUT],
        "held-out, colloquial": requests[-HELD_OUT:],
        "held-out, colloquial, in a few words": shortened,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["tuning", "held-out"], default="", help="Score only those requests.")
    parser.add_argument("--misses", action="store_true", help="Print each request that is missed.")
    options = parser.parse_args()

    parts = read_requests()
    requests = [row for rows in parts.values() for row in rows]
    catalogs = {document: read_tools(options.folder, document) for document in {row[0] for row in requests}}
    for document, right, _ in requests:
        unknown = right - {tool["name"] for tool in catalogs[document]}
        assert not unknown, f"{document} has no {unknown}"
    indexes = {document: ToolIndex(tools) for document, tools in catalogs.items()}
    merged = [tool | {"name": f"{name}_{tool['name']}"} for name in sorted(catalogs) for tool in catalogs[name]]
    merged_index = ToolIndex(merged)
    print({document: len(tools) for document, tools in sorted(catalogs.items())})

    for part, rows in parts.items():
        if not part.startswith(options.only):
            continue
        first = in_five = in_merged = 0
        for document, right, request in rows:
            found = indexes[document].rank(request)[:5]
            first += bool(right.intersection(found[:1]))
            in_five += bool(right.intersection(found))
            in_merged += any(f"{document}_{name}" in merged_index.rank(request)[:5] for name in right)
            if options.misses and not right.intersection(found):
                print(f"  missed {request!r}: {found}")
        print(f"{part}: of {len(rows)}, {in_five} in the first five and {first} first; merged, {in_merged} in five")

    many = [tool | {"name": f"s{number}_{tool['name']}"} for number, tool in enumerate(islice(cycle(merged), 1000))]
    started = time.process_time()
    index = ToolIndex(many)
    built = time.process_time() - started
    seconds = []
    for _, _, request in requests:
        started = time.process_time()
        index.rank(request)
        seconds.append(time.process_time() - started)
    median, slowest = statistics.median(seconds) * 1000, max(seconds) * 1000
    print(f"1,000 tools, CPU: index {built * 1000:.0f} ms; search {median:.1f} ms median, {slowest:.1f} ms at most")


if __name__ == "__main__":
    main()
