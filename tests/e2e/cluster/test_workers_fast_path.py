"""The fast path and the SDK's path answer alike in a worker, which keeps no sessions."""

import json

from tests.support.gateway import bare
from tests.support.raw_calls import (
    OLD,
    REGIONAL,
    REPEATABLE,
    TWICE,
    WELL_FORMED,
    observed,
    post,
    request,
)


def test_both_lanes_answer_alike_where_old_clients_have_no_session(serve):
    gateway = serve(REPEATABLE + bare(), "--workers", "2", files={"bare.tools.json": json.dumps([REGIONAL])})
    assert post(gateway, *request(version=OLD)).headers["content-type"] == "application/json"
    for case in WELL_FORMED.keys() - {"log messages", "a question"}:
        body, headers = request(**WELL_FORMED[case], version=OLD)
        assert observed(gateway, body, headers) == observed(gateway, body, headers, TWICE), case
