import pytest

from counterfoil.config.loading import EXAMPLE, load_config, load_rules
from counterfoil.errors import Problem

from tests.support.gateway import ROOT

REMOVED = "completions composing consequences editing go_aheads inquiries past replies setbacks states".split()


def vocabulary_with(text, folder):
    path = folder / "counterfoil.toml"
    path.write_text(f"[guard.words]\n{text}")
    return load_config(path, {}).config.guard.vocabulary


def test_a_config_adds_look_up_verbs_and_effects(tmp_path):
    vocabulary = vocabulary_with(
        'lookups = ["sniff"]\n[guard.words.effects]\ndelete = ["nuke"]\nprint = ["fax"]', tmp_path
    )
    assert vocabulary.is_look_up("sniff_packets", "")
    assert vocabulary.tool_effects("nuke_task") == ("delete",)
    assert vocabulary.tool_effects("fax_invoice") == ("print",)
    assert vocabulary.why_no_effect("print") is None
    assert [vocabulary.verb_of(word) for word in ("nukes", "nuked", "nuking")] == ["nuke"] * 3


@pytest.mark.parametrize(
    ("text", "is_in_force"),
    [
        ('lookup_nouns = ["outlook"]', lambda words: words.is_look_up("market_outlook", "")),
        ('nounlike = ["snapshot"]', lambda words: words.tool_verbs("snapshot_delete") == ["delete"]),
        ('things = ["alert"]', lambda words: words.tool_verbs("alert_get") == ["get"]),
        ('general = ["tweak"]', lambda words: "tweak" in words.general),
        ('approvals = ["vetting"]', lambda words: words.tool_effects("send_for_vetting") == ("request",)),
        ('irregular = { spin = ["span"] }', lambda words: words.verb_of("span") == "spin"),
        ('nouns = { erase = ["erasure"] }', lambda words: words.verb_of("erasure") == "erase"),
    ],
)
def test_a_config_extends_the_other_lists(text, is_in_force, tmp_path):
    assert not is_in_force(vocabulary_with("", tmp_path))
    assert is_in_force(vocabulary_with(text, tmp_path))


@pytest.mark.parametrize("key", REMOVED)
def test_a_removed_list_is_named_with_what_to_do(key, tmp_path):
    with pytest.raises(Problem, match=rf"guard\.words: remove '{key}'\..*counterfoil runs label"):
        vocabulary_with(f'lookups = ["sniff"]\n{key} = ["x"]', tmp_path)
    assert f"`{key}`" in (ROOT / "CHANGELOG.md").read_text()


def test_all_removed_lists_are_named_at_once(tmp_path):
    with pytest.raises(Problem, match="remove 'states', 'past'"):
        vocabulary_with("states = []\npast = []", tmp_path)


def test_a_misspelt_list_gets_a_suggestion(tmp_path):
    with pytest.raises(Problem, match=r"unknown key 'lookup'.*lookups"):
        vocabulary_with('lookup = ["sniff"]', tmp_path)


def test_the_rules_of_released_configs_and_examples_load():
    released = list(ROOT.glob("tests/fixtures/*/config.toml"))
    assert released
    for path in [*released, ROOT / "examples/counterfoil.toml", EXAMPLE]:
        assert load_rules(path).guard.vocabulary.tool_effects("delete_task") == ("delete",)
