"""The two sides of a code flow over plain HTTP: a person with cookies, and an application."""

import html
import re
import secrets
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

from authlib.oauth2.rfc7636 import create_s256_code_challenge

CALLBACK = "http://127.0.0.1:1/callback"  # never visited: tests read the redirect


def fields_of(page):
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="(.*?)">', page.text)
    return {name: html.unescape(value) for name, value in hidden}


def answer_of(response):
    assert response.status_code == 303, response.text
    return dict(parse_qsl(urlsplit(response.headers["location"]).query))


def age(gateway, table, column="expires_at", where="true"):
    gateway.sql(f"UPDATE {table} SET {column} = '2020-01-01 00:00:00.000000' WHERE {column} IS NOT NULL AND {where}")


@contextmanager
def settings(gateway, text):
    """Adds to a running gateway's config for a while."""
    before = gateway.config.read_text()
    try:
        gateway.config.write_text(f"{before}\n{text}")
        gateway.ok("POST", "/sources/reload")
        yield
    finally:
        gateway.config.write_text(before)
        gateway.ok("POST", "/sources/reload")


class Visitor:
    """Follows no redirect. With `origin`, it reaches the gateway as if through a proxy at that address."""

    def __init__(self, gateway, origin=None):
        self.gateway, self.origin, self.cookies = gateway, origin or gateway.url, {}

    @classmethod
    def operator(cls, gateway, scope=None, token=None, **more):
        visitor = cls(gateway)
        visitor.name = f"person-{secrets.token_hex(4)}"
        visitor.get(
            gateway.ok("POST", "/operators", {"name": visitor.name, "scope": scope, **more}, token=token)["link"]
        )
        return visitor

    def send(self, method, url, headers=None, **how):
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items() if value.strip('"'))
        headers = {"Host": urlsplit(self.origin).netloc, "Cookie": cookie, **(headers or {})}
        response = self.gateway.http.request(
            method, self.gateway.url + url.removeprefix(self.origin), headers=headers, **how
        )
        self.gateway.http.cookies.clear()
        self.cookies |= dict(line.split(";")[0].split("=", 1) for line in response.headers.get_list("set-cookie"))
        return response

    def get(self, url, **how):
        return self.send("GET", url, **how)

    def submit(self, page, origin=None, **fields):
        assert page.status_code == 200, page.text
        action = re.search(r'<form method="post" action="(.*?)"', page.text)[1]
        return self.send("POST", action, {"Origin": origin or self.origin}, data=fields_of(page) | fields)

    @property
    def is_signed_in(self):
        return self.get("/console").status_code == 200


def register(gateway, **metadata):
    metadata = {"redirect_uris": [CALLBACK], "token_endpoint_auth_method": "none"} | metadata
    return gateway.http.post(f"{gateway.url}/oauth/register", json=metadata)


class App:
    def __init__(self, gateway, client_id=None, **metadata):
        self.gateway, self.verifier = gateway, secrets.token_urlsafe(32)
        self.info = {"client_id": client_id} if client_id else register(gateway, **metadata).raise_for_status().json()
        self.id = self.info["client_id"]

    def url(self, **changes):
        parameters = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": CALLBACK,
            "state": 'a "b"\n&é',
            "code_challenge": create_s256_code_challenge(self.verifier),
            "code_challenge_method": "S256",
        }
        given = {name: value for name, value in (parameters | changes).items() if value is not None}
        return f"/oauth/authorize?{urlencode(given)}"

    def authorize(self, visitor, **changes):
        page = visitor.get(self.url(**changes))
        return answer_of(page if page.is_redirect else visitor.submit(page, decision="approve"))

    def post(self, endpoint, **form):
        method, secret = self.info.get("token_endpoint_auth_method"), self.info.get("client_secret")
        form = {"client_id": self.id} | ({"client_secret": secret} if method == "client_secret_post" else {}) | form
        auth = (self.id, secret) if method == "client_secret_basic" else None
        return self.gateway.http.post(f"{self.gateway.url}/oauth/{endpoint}", data=form, auth=auth)

    def redeem(self, code, **changes):
        form = {"code": code, "code_verifier": self.verifier, "redirect_uri": CALLBACK}
        return self.post("token", grant_type="authorization_code", **form | changes)

    def refresh(self, tokens, **more):
        return self.post("token", grant_type="refresh_token", refresh_token=tokens["refresh_token"], **more)

    def connect(self, visitor, **changes):
        return self.redeem(self.authorize(visitor, **changes)["code"]).raise_for_status().json()
