import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.catalog.policy import check_layer
from counterfoil.catalog.tool import ToolRecord, build_tool
from counterfoil.errors import Problem
from counterfoil.rules.conditions import compile_condition
from counterfoil.rules.rules import decide

PROPERTIES = {"amount": {}, "branch": {}, "a-b": {}, "tags": {}, "payment": {"properties": {"amount": {}}}}


def rule(when, then="deny"):
    return {"when": when, "then": then}


def tool_with(policies, overrides=(), **schema):
    definition = {"name": "refund", "inputSchema": {"type": "object", "properties": PROPERTIES} | schema}
    record = ToolRecord("shop", "refund", "refund", definition, definition, [], {}, {"rules": list(overrides)})
    return build_tool(record, {pattern: {"rules": rules} for pattern, rules in policies.items()})


def outcome(tool, **arguments):
    ruling = decide(tool.rules, {"arguments": arguments, "client": "agent", "subject": "", "tool": tool.name})
    return ruling and ("fault" if ruling.fault else ruling.then)


@pytest.mark.parametrize(
    ("when", "arguments", "expected"),
    [
        ("arguments.amount > 100", {"amount": 100}, None),
        ("arguments.amount > 100", {"amount": 100.01}, "deny"),
        ("arguments.amount > 100", {"amount": 10**30}, "deny"),
        ("arguments.amount > 100", {"amount": "150"}, "fault"),
        ("arguments.amount > 100", {"amount": True}, "fault"),
        ("arguments.amount > 100", {"amount": None}, "fault"),
        ("arguments.amount > 100", {}, "fault"),
        ("arguments.amount", {"amount": 1}, "fault"),
        ("arguments.branch == 'main'", {"branch": None}, "fault"),
        ("arguments.branch == null", {"branch": None}, "deny"),
        ("has(arguments.amount) && arguments.amount > 100", {"amount": None}, None),
        ("arguments.branch.lowerAscii().trim() == 'main'", {"branch": " MAIN"}, "deny"),
        ("arguments.branch.matches(r'^release/\\d+$')", {"branch": "release/12"}, "deny"),
        ("arguments.branch.contains('prod')", {"branch": "a\0prod"}, "deny"),
        ("arguments['a-b'] in [1, 2]", {"a-b": 2.0}, "deny"),
        ("arguments.tags.exists(tag, tag.startsWith('prod'))", {"tags": ["a", "prod-1"]}, "deny"),
        ("sum(arguments.tags.map(t, t.n)) > 2", {"tags": [{"n": 1}, {"n": 2}]}, "deny"),
        ("arguments.branch.lowerAscii() == 'main'", {"branch": ["main", "x"]}, "fault"),
        ("arguments.branch.upperAscii() == 'MAIN'", {"branch": {"name": "main"}}, "fault"),
        ("arguments.amount == 7", {"amount": "7"}, "fault"),
        ("arguments.amount == 7", {"amount": "8"}, None),
        ("arguments.amount == 7 || arguments.amount == '7'", {"amount": "7"}, "deny"),
        ("arguments.amount == 'all'", {"amount": 7}, None),
        ("arguments.amount in ['7', '8']", {"amount": 7}, "fault"),
        ("arguments.payment.amount == true", {"payment": {"amount": "True"}}, "fault"),
        ("arguments.branch == 'main'", {"branch": ["main"]}, "fault"),
        ("arguments.branch == '7' && arguments.amount > 7", {"branch": "7", "amount": 8}, "deny"),
        ("arguments.branch == '7' && arguments.amount == 7", {"branch": "7", "amount": 7}, "deny"),
        ("type(arguments.amount) == string", {"amount": "1"}, "deny"),
        ("client == 'agent' && tool.endsWith('fund') && subject == ''", {}, "deny"),
    ],
)
def test_a_rule_holds_or_not_or_stops_the_call(when, arguments, expected):
    tool = tool_with({"refund": [rule(when)]})
    assert (outcome(tool, **arguments), tool.problems) == (expected, [])


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("arguments.amount >", "column 19, where it ends too soon"),
        ("arguments.amount = 3", "column 18, at '= 3'. CEL has =="),
        ("true &&\n  client == 'a' and true", "line 2, column 17, at 'and true'"),
        ("argument.amount > 1", "no 'argument' to read. Did you mean 'arguments'"),
        ("arguments.branch == main", "no 'main' to read"),
        ("arguments.branch.startswith('a')", "no function 'startswith'. Did you mean 'startsWith'"),
        ("arguments.branch.matches('(')", "not a valid regular expression"),
        ("client > 3", "types do not fit"),
        ("client", "true or false"),
        ("", "not valid CEL"),
        ("(" * 900 + "true" + ")" * 900, "not valid CEL"),
        ("true || " * 300 + "true", "at most 2000"),
    ],
    ids=range(12),
)
def test_a_faulty_condition_is_refused_when_it_is_set(when, cause):
    with pytest.raises(Problem, match=r"rules\.1\.when: ") as raised:
        check_layer({"rules": [rule("true"), rule(when)]})
    assert cause in raised.value.message


def test_the_first_rule_of_a_layer_wins_and_then_the_strictest_layer():
    small, large = rule("arguments.amount < 10", "allow"), rule("arguments.amount > 1000")
    tool = tool_with({"*": [large], "refund": [small, rule("true", "approve"), rule("true")]}, [rule("true", "allow")])
    assert [outcome(tool, amount=amount) for amount in (1, 50, 5000)] == ["allow", "approve", "deny"]
    assert outcome(tool_with({"*": [rule("true")], "refund": []})) == "deny"


@pytest.mark.parametrize(
    ("when", "arguments", "expected"),
    [
        ("arguments.ref == 'main'", {}, None),
        ("!('ref' in arguments)", {}, None),
        ("arguments.payment.tip > 1", {"payment": {"amount": 5}}, None),
        ("arguments.amount > 1", {}, "fault"),
        ("arguments.ref == 'main' || arguments.branch == 'main'", {"branch": "main"}, "deny"),
        ("arguments.ref == 'main' || arguments.branch == 'main'", {"branch": "fix"}, None),
        ("arguments.ref == 'main' || arguments.branch == 'main'", {}, "fault"),
        ("client != 'arguments.ref' // arguments.other", {}, "deny"),
    ],
)
def test_a_globs_rule_skips_only_what_the_tool_lacks(when, arguments, expected):
    tool = tool_with({"*": [rule(when)]})
    assert (outcome(tool, **arguments), tool.blocked) == (expected, None)


def test_a_globs_rule_sees_an_argument_that_a_free_form_tool_is_given():
    tool = tool_with({"*": [rule("arguments.ref == 'main'")]}, additionalProperties=True)
    assert (outcome(tool), outcome(tool, ref="main")) == (None, "deny")


@pytest.mark.parametrize("path", ["amout", "payment.amout"])
def test_a_misspelt_argument_puts_the_tool_on_hold(path):
    assert "Did you mean" in tool_with({"refund": [rule(f"has(arguments.{path})")]}).blocked


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
WORDS = (
    "arguments .amount [0] ['a'] ( ) + - / % > == && ! ? : 0 1.5 'é' size( .substring( -9223372036854775808 .all(x, x"
)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=6).map(" ".join), JSON)
def test_no_condition_or_value_raises_anything_else(text, value):
    for when in (text, f"arguments.amount {text}", "-arguments.amount / 0 < arguments.amount % -1"):
        try:
            compile_condition(when)
        except ValueError:
            continue
        assert outcome(tool_with({"refund": [rule(when)]}), amount=value) in (None, "deny", "fault")


def test_a_value_that_a_function_refuses_is_not_logged(caplog):
    tool = tool_with({"refund": [rule("bool(arguments.branch)")]})
    assert (outcome(tool, branch="a-secret"), "a-secret" in caplog.text) == ("fault", False)
