"""Renames, fixed values and defaults: the advertised schema, and the way back to the source's arguments."""

import copy
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.errors import Refusal

from tests.support.gateway import ROOT
from tests.support.tools import make_tool, obj

CASES = json.loads((ROOT / "tests/cases/schemas.json").read_text())
TEXT = {"type": "string"}


def schema_of(tool):
    return tool.advertised["inputSchema"]


def refusal(tool, arguments):
    with pytest.raises(Refusal) as caught:
        tool.to_source(arguments)
    assert caught.value.code == "invalid_arguments"
    return caught.value.message


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_case(case):
    original = copy.deepcopy(case["schema"])
    tool = make_tool(case["schema"], rename=case["rename"])
    assert case["schema"] == original
    error = case["expect"].get("error")
    if error == "invalid_arguments":
        assert "record_id" in refusal(tool, case["call"])
    elif error:
        assert [fault.code for fault in tool.faults] == [error]
    else:
        assert tool.to_source(case["call"]) == case["expect"]["upstream"]
        assert {"$defs", "definitions"} & original.keys() <= schema_of(tool).keys()
        if case["name"] != "object_sent_as_json_string":
            jsonschema.validate(case["call"], schema_of(tool))


def test_the_old_name_alone_is_refused_naming_the_new_one():
    tool = make_tool(obj(filter=obj(code=TEXT)), rename={"filter.code": "state"})
    assert "'filter.code' is now called 'state'" in refusal(tool, {"filter": {"code": "x"}})


def test_two_names_can_swap():
    tool = make_tool(obj(a=TEXT, b={"type": "integer"}), rename={"a": "b", "b": "a"})
    assert tool.to_source({"b": "text", "a": 1}) == {"a": "text", "b": 1}


def test_dropping_a_faulty_rename_is_checked_for_the_collision_that_it_brings_back():
    tool = make_tool(obj(a=TEXT, b=TEXT, c=TEXT), rename={"a": "b", "b": "c"})
    assert {(fault.code, fault.path) for fault in tool.faults} == {("rename_collision", p) for p in "ab"}
    assert list(schema_of(tool)["properties"]) == ["a", "b", "c"]


@pytest.mark.parametrize("reference", ["#", "#/properties/start", "#day", "https://example.com/s#/properties/start"])
def test_a_reference_keeps_its_meaning_when_its_target_is_edited(reference):
    schema = obj(day=TEXT, start=obj(day=TEXT) | {"$anchor": "day"}, end={"$ref": reference})
    tool = make_tool(schema | {"$id": "https://example.com/s"}, rename={"start.day": "first", "day": "on"})
    sent = {"on": "Sun", "start": {"first": "Mon"}, "end": {"day": "Fri"}}
    jsonschema.validate(sent, schema_of(tool))
    assert tool.to_source(sent) == {"day": "Sun", "start": {"day": "Mon"}, "end": {"day": "Fri"}}
    assert "end" in refusal(tool, {"end": {"first": "Fri"}})


def test_every_keyword_that_names_a_property_follows_the_rename():
    schema = {
        "type": "object",
        "oneOf": [obj(kind={"const": "a"}, x=TEXT) | {"required": ["kind", "x"]}, obj(kind={"const": "b"}, y=TEXT)],
        "discriminator": {"propertyName": "kind"},
        "dependentRequired": {"kind": ["x"], "x": ["kind"]},
        "if": {"required": ["kind"]},
        "examples": [{"kind": "a", "x": "1"}],
    }
    tool = make_tool(schema, rename={"kind": "sort"})
    assert "kind" not in json.dumps(schema_of(tool))
    assert tool.to_source({"sort": "a", "x": "1"}) == {"kind": "a", "x": "1"}


def test_a_name_with_a_dot_is_quoted_and_suggested():
    schema = obj(**{"page.size": TEXT})
    assert r"'page\.size'" in make_tool(schema, rename={"page.size": "n"}).problems[0]
    assert make_tool(schema, rename={r"page\.size": "n"}).to_source({"n": "5"}) == {"page.size": "5"}


def test_a_fixed_value_is_hidden_and_cannot_be_got_round():
    scope = {"anyOf": [obj(tenant=TEXT, q=TEXT) | {"required": ["tenant"]}, {"type": "null"}, TEXT]}
    tool = make_tool(obj(scope=scope), fixed={"scope.tenant": "acme"}, defaults={"scope": {"tenant": "other"}})
    assert "tenant" not in json.dumps(schema_of(tool))
    for sent in ({}, {"scope": None}, {"scope": {}}):
        assert tool.to_source(sent) == {"scope": {"tenant": "acme"}}
    assert "set by the gateway" in refusal(tool, {"scope": {"tenant": "other"}})
    assert "must be an object" in refusal(tool, {"scope": '{"tenant": "other"}'})


def test_a_default_fills_only_what_is_omitted():
    schema = obj(limit={"type": ["integer", "null"]}, rows={"type": "array", "items": obj(n=TEXT)}, view=obj(n=TEXT))
    defaults = {"limit": 5, "rows[].n": "1", "view.n": "2"}
    tool = make_tool(schema | {"required": ["limit"]}, defaults=defaults, rename={"limit": "most"})
    assert schema_of(tool)["properties"]["most"]["default"] == 5
    assert tool.to_source({}) == {"limit": 5, "view": {"n": "2"}}
    sent = {"most": None, "rows": [{}, {"n": "3"}], "view": {"n": ""}}
    assert tool.to_source(sent) == {"limit": None, "rows": [{"n": "1"}, {"n": "3"}], "view": {"n": ""}}


def test_a_default_does_not_invent_an_object_that_would_be_invalid():
    tool = make_tool(obj(page=obj(size=TEXT, after=TEXT) | {"required": ["after"]}), defaults={"page.size": "9"})
    assert tool.to_source({}) == {}


def test_a_value_of_the_wrong_type_is_a_fault():
    tool = make_tool(obj(n={"$ref": "#/$defs/N"}) | {"$defs": {"N": {"type": "integer"}}}, defaults={"n": "five"})
    assert [fault.code for fault in tool.faults] == ["invalid_policy"]


def test_a_refusal_says_where_but_never_quotes_the_value():
    tool = make_tool(obj(login={"anyOf": [obj(password={"type": "string", "minLength": 20}), {"type": "null"}]}))
    message = refusal(tool, {"login": {"password": "hunter22"}})
    assert "login.password" in message
    assert "hunter22" not in message


def test_a_number_that_json_cannot_carry_is_refused():
    assert "NaN" in refusal(make_tool({"type": "object"}), {"n": [float("inf")]})


@pytest.mark.parametrize("sent", [{"view": {"n": "\ud83d"}}, {"view": '{"n": "\\ud83d"}'}, {"other": "\ud83d"}])
def test_a_lone_surrogate_that_a_model_wrote_is_refused(sent):
    assert "lone surrogate" in refusal(make_tool(obj(view=obj(n=TEXT))), sent)


def test_an_undeclared_older_draft_is_understood():
    tool = make_tool(obj(n={"type": "number", "minimum": 0, "exclusiveMinimum": True}))
    assert tool.to_source({"n": 1}) == {"n": 1}
    assert "n:" in refusal(tool, {"n": 0})


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(TEXT))
    assert "cannot be used" in make_tool(obj(n={"$ref": (tmp_path / "s.json").as_uri()})).blocked


NODE = obj(a=TEXT, b={"$ref": "#/$defs/Node"}, c={"type": "array", "items": {"$ref": "#/$defs/Node"}})
trees = st.recursive(
    st.fixed_dictionaries({}, optional={"a": st.text(max_size=2)}),
    lambda inner: st.fixed_dictionaries({}, optional={"a": st.just("x"), "b": inner, "c": st.lists(inner, max_size=2)}),
    max_leaves=6,
)
paths = st.builds(
    lambda parents, last: ".".join([*parents, last]),
    st.lists(st.sampled_from(["b", "c[]"]), max_size=2),
    st.sampled_from("abc"),
)


@given(trees, st.sets(paths, max_size=5))
def test_any_renames_in_a_recursive_schema_lead_back_to_the_same_arguments(tree, renamed):
    def as_sent(value, path):
        if isinstance(value, list):
            return [as_sent(item, f"{path}[]") for item in value]
        if not isinstance(value, dict):
            return value
        inner = {key: f"{path}.{key}".lstrip(".") for key in value}
        return {key.upper() if inner[key] in renamed else key: as_sent(value[key], inner[key]) for key in value}

    tool = make_tool(NODE | {"$defs": {"Node": NODE}}, rename={path: path[-1].upper() for path in renamed})
    jsonschema.validate(as_sent(tree, ""), schema_of(tool))
    assert tool.to_source(as_sent(tree, "")) == tree


PAYMENT = obj(kind={"enum": ["card", "bank"]}, card=TEXT, iban=TEXT) | {
    "if": {"properties": {"kind": {"const": "card"}}},
    "then": {"required": ["card"]},
    "else": {"required": ["iban"]},
}


@pytest.mark.parametrize("field", ["fixed", "defaults"])
def test_a_supplied_value_picks_the_branch_that_it_would_have_picked(field):
    tool = make_tool(PAYMENT, **{field: {"kind": "bank"}})
    assert tool.to_source({"iban": "x"}) == {"iban": "x", "kind": "bank"}
    assert "iban" in refusal(tool, {"card": "x"})
    tagged = obj(t={"oneOf": [obj(k={"const": tag}, v=TEXT) for tag in "ab"]})
    assert make_tool(tagged, **{field: {"t.k": "a"}}).to_source({"t": {"v": "x"}}) == {"t": {"v": "x", "k": "a"}}


def test_what_the_policy_makes_of_a_call_must_still_suit_the_source():
    tool = make_tool(obj(f=obj(q=TEXT, tenant=TEXT) | {"required": ["q"]}), fixed={"f.tenant": "acme"})
    assert '"q" is a required property' in refusal(tool, {})
    either = obj(rows={"anyOf": [{"type": "array", "items": obj(tenant=TEXT)}, {"type": "object"}]})
    assert "must be an array" in refusal(make_tool(either, fixed={"rows[].tenant": "acme"}), {"rows": {"tenant": "x"}})


def test_a_secret_default_is_used_but_not_advertised():
    tool = make_tool(obj(api_key=TEXT), defaults={"api_key": "sk-secret"})
    assert tool.to_source({}) == {"api_key": "sk-secret"}
    assert "sk-secret" not in json.dumps([tool.advertised, tool.shown_policy()])


def test_a_pattern_in_another_dialect_is_left_to_the_source():
    tool = make_tool(obj(a=TEXT | {"pattern": "^[^]*$", "required": True}, b=TEXT | {"pattern": "^x"}))
    assert tool.to_source({"a": "y"}) == {"a": "y"}
    assert "b:" in refusal(tool, {"b": "y"})
