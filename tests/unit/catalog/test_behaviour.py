"""What a tool's definition says that it does. The cases are model-written and model-labelled."""

import pytest

from counterfoil.catalog.behaviour import may_be_read_only, reads_as_look_up


def schema(**parameters):
    return {"type": "object", "properties": parameters}


@pytest.mark.parametrize(
    "name",
    "drop_table deleteUser db_truncate clear_history send_email update_status set_owner create_issue write_file "
    "transfer_funds get_or_create_user execute_and_delete issues.close cancel-order slack_post_message "
    "place_order git_commit mark_as_read shutdown_server deletetask".split(),
)
def test_a_name_that_says_it_changes_outweighs_a_read_only_hint(name):
    assert not may_be_read_only({"name": name})


@pytest.mark.parametrize(
    "name",
    "get_deleted_items open_nodes git_log resolve-library-id generate_chart export_report add can_delete "
    "preview_delete order_status update_history file_info list_transfers directory_tree echo "
    "deploy_status refund_policy dry_run_delete commit_history dropbox_search deleted_items".split(),
)
def test_other_names_leave_a_read_only_hint_standing(name):
    assert may_be_read_only({"name": name})


def test_a_destructive_hint_outweighs_a_read_only_hint():
    assert not may_be_read_only({"name": "get_task", "annotations": {"destructiveHint": True}})


@pytest.mark.parametrize(
    ("name", "description", "parameters"),
    [
        ("get_issue", "", {}),
        ("list_issues", "List open and closed issues, with comments and labels. Use 'after' to page.", {}),
        ("search_code", "Search code and return matching files", {"query": {}}),
        ("GetLiveContext", "Provides real-time information about the current state of devices.", {}),
        ("git_status", "Shows the working tree status", {}),
        ("git_log", "Shows the commit logs", {}),
        ("open_nodes", "Retrieve nodes by their names", {}),
        ("issue_read", "Get information about an issue.", {"method": {"enum": ["get", "get_comments"]}}),
        ("read_text_file", "Read a file as text. Handles encodings and provides detailed errors.", {}),
        ("list_events", "List events. Use this before you update or delete an event.", {}),
        ("weather", "Returns the weather in a city", {}),
        ("get_order", "Get an order, its refunds and its payment status", {}),
    ],
)
def test_these_actions_read_as_look_ups(name, description, parameters):
    assert reads_as_look_up(name, description, schema(**parameters))


@pytest.mark.parametrize(
    ("name", "description", "parameters"),
    [
        ("get_or_create_user", "Gets a user", {}),
        ("get_folder", "Gets a folder, creating it if need be", {}),
        ("read_message", "Reads a message and marks it as seen", {}),
        ("fetch_job", "Fetch the next job. This also removes the job from the queue.", {}),
        ("GetRide", "Book a cab for any destination", {}),
        ("query", "Run a query", {"sql": {}}),
        ("read_query", "Query the database", {"query": {}}),
        ("search", "Search with a SQL statement", {"query": {}}),
        ("get_output", "Gets the output", {"command": {}}),
        ("fetch_url", "Fetch a URL", {"method": {"enum": ["GET", "DELETE"]}}),
        ("return_items", "Return some items of a delivered order.", {}),
        ("list_item", "List an item for sale", {}),
        ("show_notification", "Show a notification", {}),
        ("get_next_job", "Pops the next job off the queue", {}),
        ("get_ticket", "Get a ticket. Looks in all projects. If none exists, one is created.", {}),
        ("get_rows", "Get rows using SQL", {"text": {}}),
        ("fetch_data", "Fetch data from the database", {"query": {}}),
        ("git_pull", "", {}),
        ("report_spam", "Report a message as spam", {}),
        ("verify_email", "", {}),
        ("check_in", "", {}),
        ("delete_task", "Returns the deleted task", {}),
        ("act", "", {}),
    ],
)
def test_these_never_do(name, description, parameters):
    assert not reads_as_look_up(name, description, schema(**parameters))
