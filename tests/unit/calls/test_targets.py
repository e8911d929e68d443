"""Which calls of a tool are on the same record."""

import pytest

from counterfoil.grounding.targets import record_named


@pytest.mark.parametrize(
    ("tool", "first", "change", "is_same"),
    [
        ("set_light_color", {"light": "hall", "color": "red"}, {"color": "blue"}, True),
        ("set_light_color", {"light": "hall", "color": "red"}, {"light": "den"}, False),
        ("set_theme", {"theme": "dark"}, {"theme": "light"}, True),
        ("assign_ticket", {"ticket": "T-1", "user_id": 1}, {"user_id": 2}, True),
        ("assign_issue", {"issue_key": "P-1", "assignee": "ann"}, {"issue_key": "P-2"}, False),
        ("deploy_service", {"service": "api", "version": "1"}, {"version": "2"}, True),
        ("restart_service", {"service": "api"}, {"service": "web"}, False),
        ("merge_pull_request", {"owner": "a", "repo": "b", "pull_number": 1}, {"pull_number": 2}, False),
        ("refund", {"order_id": 1, "amount": 5}, {"amount": 6}, True),
        ("refund", {"order_id": 1, "amount": 5}, {"order_id": 2}, False),
        ("send_message", {"channel_id": "C1", "text": "Hi"}, {"text": "Bye"}, False),
    ],
)
def test_a_record_is_named_by_its_ids_or_by_all_but_the_value_that_is_set(tool, first, change, is_same):
    schema = {"properties": {name: {} for name in first}}
    assert (record_named(tool, None, schema, first) == record_named(tool, None, schema, first | change)) is is_same
