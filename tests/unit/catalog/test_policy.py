from dataclasses import replace

import pytest

from counterfoil.catalog.naming import choose_name
from counterfoil.catalog.policy import check_layer, is_valid_name, patch_overrides
from counterfoil.catalog.review import cross_checked, unused_policies
from counterfoil.catalog.tool import Offer, accepted, build_tool, offered
from counterfoil.errors import Problem

from tests.support.tools import make_record, obj

SCHEMA = obj(a={}, b={})
READ_ONLY = {"readOnlyHint": True}


def test_layers_merge_field_by_field_in_order():
    record = replace(make_record(SCHEMA), declared={"pin": True, "timeout_seconds": 1}, overrides={"enabled": False})
    policies = {
        "t": {"description": "exact", "enabled": True},
        "*": {"description": "glob", "timeout_seconds": 2, "rate_limit": "1/day"},
        "?": {"timeout_seconds": 3},
        "other*": {"timeout_seconds": 4},
    }
    policy = build_tool(record, policies).policy
    assert (policy.pin, policy.rate_limit, policy.timeout_seconds) == (True, "1/day", 3)
    assert (policy.description, policy.enabled) == ("exact", False)


def test_protections_add_up_across_layers():
    record = replace(make_record(obj(a={}, b={}, c={})), declared={"redact": ["pin"], "fixed": {"c": {"x": 1}}})
    policies = {
        "t": {"fixed": {"b": 2, "c": {"y": 2}}, "redact": ["b"], "grounded": ["b"]},
        "*": {"fixed": {"a": 1, "b": 1}, "redact": ["ssn"], "grounded": ["a"]},
        "?": {"fixed": {"not_its_own": 1}, "grounded": ["not_its_own"]},
    }
    tool = build_tool(record, policies)
    assert tool.policy.fixed == {"a": 1, "b": 2, "c": {"x": 1, "y": 2}}
    assert (tool.policy.redact, tool.policy.grounded) == (["pin", "ssn", "b"], ["a", "b"])
    assert tool.grounds_by_default


def test_an_empty_value_clears_the_earlier_layers_and_the_default():
    policies = {
        "*": {"fixed": {"a": 1}, "redact": ["ssn"], "grounded": ["a"]},
        "?": {"fixed": {}, "redact": [], "grounded": []},
        "t": {"grounded": ["b"]},
    }
    tool = build_tool(make_record(SCHEMA), policies)
    assert (tool.policy.fixed, tool.policy.redact, tool.policy.grounded) == ({}, [], ["b"])
    assert not tool.grounds_by_default


def test_hints_loosen_no_guard():
    assert build_tool(make_record(SCHEMA, annotations={"idempotentHint": True}), {}).policy.repeat == "guard"
    stored = replace(make_record(SCHEMA, annotations=READ_ONLY | {"destructiveHint": True}), hints=["readOnlyHint"])
    tool = build_tool(stored, {})
    assert (tool.policy.require_receipt, tool.advertised["annotations"]["readOnlyHint"]) == (True, False)
    assert not tool.problems


def test_a_patch_keeps_only_its_differences_from_the_file():
    base = {"rename": {"a": "x"}, "fixed": {"key": "from-the-file"}}
    overrides = patch_overrides(base, {}, {"rename": {"a": None, "b": "y"}, "fixed": {"n": 1}, "enabled": False})
    assert overrides == {"rename": {"a": None, "b": "y"}, "fixed": {"n": 1}, "enabled": False}
    assert patch_overrides(base, overrides, {"rename": {"a": "x", "b": None}, "fixed": None, "enabled": None}) == {}


@pytest.mark.parametrize(
    ("layer", "says"),
    [
        ({"require_reciept": True}, "Did you mean 'require_receipt'"),
        ({"enabled": "false"}, "enabled: Input should be a valid boolean"),
        ({"rate_limit": "10 per minute"}, "10/minute"),
        ({"timeout_seconds": 0}, "greater than 0"),
        ({"rename": {"a..b": "c"}}, "is not a path"),
        ({"rename": {"a[]": "c"}}, "drop the last []"),
        ({"rename": {"a.b": "a.c"}}, "last segment only"),
        ({"grounded": ["a["]}, "is not a path"),
        ({"grounds": "rows[?"}, "not valid JMESPath"),
        ({"confirm": {"that": "result.state == deleted"}}, "put text in 'single quotes'"),
        ({"confirm": {"that": "lenght(result) > `0`"}}, "Did you mean 'length'"),
        ({"confirm": {"that": "contains(result)"}}, "takes 2 argument"),
        ({"confirm": {"that": "check.gone"}}, "name the look-up"),
        ({"confirm": {"that": "`true`"}}, "confirms nothing"),
        ({"preview": {"tool": "t", "arguments": {"a": "result.id"}}}, "no 'result' to read"),
        ({"fixed": {"a": "***"}}, "the mask"),
        ({"defaults": {"a": float("nan")}}, "is not JSON"),
    ],
)
def test_a_faulty_policy_names_its_fault(layer, says):
    with pytest.raises(Problem) as caught:
        check_layer(layer)
    assert caught.value.code == "invalid_policy"
    assert says in caught.value.message


def test_a_source_can_tighten_a_tool_but_not_loosen_it():
    record = make_record(SCHEMA, annotations=READ_ONLY)
    assert not build_tool(record, {}).policy.require_receipt
    tightened = offered(record, Offer(make_record(SCHEMA).definition), {})
    assert build_tool(tightened, {}).policy.require_receipt

    loosened = build_tool(offered(tightened, Offer(record.definition), {}), {})
    assert loosened.policy.require_receipt
    assert loosened.advertised["annotations"] == {"readOnlyHint": False}
    assert not build_tool(accepted(loosened.record), {}).policy.require_receipt


def test_a_glob_skips_tools_without_the_parameter_but_holds_one_that_loses_it():
    policies = {"*": {"fixed": {"a": 1}}}
    assert not build_tool(make_record(obj(b={})), policies).problems
    changed = offered(make_record(SCHEMA), Offer(make_record(obj(renamed_a={})).definition), policies)
    assert "no parameter 'a'" in build_tool(changed, policies).blocked


@pytest.mark.parametrize("source_name", ["files.read", "x" * 100, "läsa", "taken", ""])
def test_a_made_name_is_valid_free_and_stable(source_name):
    taken = {"taken", "my_source_taken"}
    name = choose_name("my source", "", source_name, taken)
    assert is_valid_name(name)
    assert name not in taken
    assert name == choose_name("my source", "", source_name, taken)
    assert name != choose_name("my source", "", source_name, taken | {name})


def test_a_misspelt_path_under_a_glob_holds_the_tool_that_it_was_meant_for():
    policies = {"*": {"fixed": {"repo_pth": "/srv"}}}
    shapes = {"commit": obj(repo_path={}), "now": obj(zone={})}
    tools = {name: build_tool(replace(make_record(schema), name=name), policies) for name, schema in shapes.items()}
    checked = cross_checked(tools, policies)
    assert "Did you mean 'repo_path'" in checked["commit"].blocked
    assert not checked["now"].problems
    assert "none of its tools takes" in unused_policies(tools, policies)[0]
