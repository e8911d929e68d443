"""People who connect an assistant by signing in, and then their own accounts at a source."""

import re

from tests.support.gateway import code_of, text_of
from tests.support.oauth import App, Visitor, fields_of


def link_in(refusal):
    assert code_of(refusal) == "account_not_connected", refusal
    return re.search(r"http://\S+", text_of(refusal))[0]


def press(visitor, page, intent, source, **fields):
    """Sends one of the accounts page's forms."""
    assert page.status_code == 200, page.text
    action = re.search(r'action="(/console/accounts.*?)"', page.text)[1]
    form = fields_of(page) | {"intent": intent, "source": source} | fields
    return visitor.send("POST", action, {"Origin": visitor.origin}, data=form)


class Person:
    def __init__(self, gateway, app=None):
        self.gateway, self.visitor = gateway, Visitor.operator(gateway, "mcp")
        self.name = self.visitor.name
        self.token = (app or App(gateway)).connect(self.visitor, scope="mcp")["access_token"]

    def call(self, tool, arguments=None, **how):
        return self.gateway.call(tool, arguments, token=self.token, **how)

    def press(self, intent, source, **fields):
        return press(self.visitor, self.visitor.get("/console/accounts"), intent, source, **fields)

    def paste(self, source, key):
        saved = self.press("key", source, key=key)
        assert saved.status_code == 303, saved.text
        return self


def mcp_source(upstream):
    return f'[sources.team]\nurl = "{upstream.url}/mcp"\nper_user = true\n'


def sign_in(person, upstream, decision="approve"):
    """Returns their name at the source, and the address to which it sends their browser back."""
    there = Visitor.operator(upstream, "mcp")
    consent = there.get(person.press("sign_in", "team").headers["location"])
    return there.name, there.submit(consent, decision=decision).headers["location"]
