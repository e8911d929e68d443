"""The docs list what the code has, and their links and config examples are valid."""

import re
import tomllib

import pytest
import typer

import counterfoil
from counterfoil.catalog.policy import Policy
from counterfoil.config.model import Config, LimitsConfig, ModelConfig
from counterfoil.telemetry.metrics import METRICS
from counterfoil_admin.cli.commands import app

from tests.support.gateway import ROOT

LINK = r"\]\((?:docs/)?([\w-]+\.md)(?:#([\w-]+))?\)"
PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", PAGES)
def test_config_examples_are_valid_and_links_lead_somewhere(page):
    for example in re.findall(r"```toml\n(.*?)```", PAGES[page], re.DOTALL):
        Config.model_validate(tomllib.loads(example))
    for target, heading in re.findall(LINK, PAGES[page]):
        assert f"# {heading.replace('-', ' ')}" in PAGES[target].lower()


def test_the_pages_have_examples_and_links_to_check():
    assert "```toml\n" in PAGES["configuration.md"]
    assert re.search(LINK, PAGES["README.md"])


def test_every_policy_field_command_and_public_name_is_listed():
    assert [field for field in Policy.model_fields if f"`{field}`" not in PAGES["policies.md"]] == []
    assert [name for name in counterfoil.__all__ if f"`{name}`" not in PAGES["development.md"]] == []
    for name, command in typer.main.get_command(app).commands.items():
        [row] = [line for line in PAGES["administration.md"].splitlines() if re.match(rf"\| (`\w+`, )?`{name}\b", line)]
        assert [inner for inner in getattr(command, "commands", ()) if inner not in row] == []


def test_every_model_setting_is_listed():
    assert [field for field in ModelConfig.model_fields if f"`{field}`" not in PAGES["chat.md"]] == []


def test_every_key_is_documented():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name in LimitsConfig.model_fields if f"`{name}`" not in page] == []


def test_every_metric_is_documented():
    assert [name for name in METRICS if f"`{name}`" not in (ROOT / "docs/monitoring.md").read_text()] == []
