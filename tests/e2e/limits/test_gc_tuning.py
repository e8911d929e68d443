"""A request that has been answered must not stay in memory, waiting for the collector."""

from tests.support.gateway import bare

ASKABLE = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
PROBE = """
import gc, tracemalloc, counterfoil

@counterfoil.tool
async def collect():
    return {"objects": gc.collect()}

@counterfoil.tool
async def memory():
    tracemalloc.start()
    return {"megabytes": tracemalloc.get_traced_memory()[0] / 1e6}
"""


def test_a_call_leaves_no_cycles_and_large_ones_that_fail_are_collected(serve):
    config = f'{bare()}[sources.probe]\npython = "probe.py"\n[limits]\nbody_memory = "100 MiB"\n'
    gateway = serve(config + '\n[tools."*"]\nrepeat = "allow"', files={"probe.py": PROBE})

    def left_by_calls():
        for _ in range(50):
            gateway.call("act"), gateway.call("look")
        return gateway.call("collect")["structuredContent"]["objects"]

    left_by_calls()  # the first of each compiles things
    assert left_by_calls() < 1000  # periodic tasks leave a few, where one cycle in a call would leave 4,000

    gateway.call("memory")
    for _ in range(20):  # an exception's traceback holds the request, in a cycle
        refused = gateway.rpc("tools/call", {"name": "none", "arguments": {"text": "x" * 2_000_000}}, meta=ASKABLE)
        assert "Unknown tool" in refused.text
    assert gateway.call("memory")["structuredContent"]["megabytes"] < 30
