"""The docs keep up with the code."""

import re
import tomllib

import pytest
import typer

import counterfoil
from counterfoil.catalog.policy import Policy
from counterfoil.config.model import Config
from counterfoil_admin.cli.main import app

from tests.support.gateway import ROOT, text_of

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", PAGES)
def test_config_examples_are_valid_and_links_lead_somewhere(page):
    for example in re.findall(r"```toml\n(.*?)```", PAGES[page], re.DOTALL):
        Config.model_validate(tomllib.loads(example))
    for target, heading in re.findall(r"\]\((?:docs/)?([\w-]+\.md)(?:#([\w-]+))?\)", PAGES[page]):
        assert f"# {heading.replace('-', ' ')}" in PAGES[target].lower()


def test_every_policy_field_command_and_public_name_is_listed():
    assert [field for field in Policy.model_fields if f"`{field}`" not in PAGES["policies.md"]] == []
    assert [name for name in counterfoil.__all__ if f"`counterfoil.{name}`" not in PAGES["development.md"]] == []
    for name, command in typer.main.get_command(app).commands.items():
        [row] = [line for line in PAGES["administration.md"].splitlines() if re.match(rf"\| (`\w+`, )?`{name}\b", line)]
        assert [inner for inner in getattr(command, "commands", ()) if inner not in row] == []


def test_the_example_config_works(serve):
    gateway = serve(None, "--config", ROOT / "examples/counterfoil.toml")
    assert "Receipt: call_" in text_of(gateway.call("void_invoice", {"invoice": "INV-1"}))
