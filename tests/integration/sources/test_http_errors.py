"""What becomes of a call, and of its source, when the answer is an HTTP error."""

import ssl
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.gateway import code_of, eventually, receipt_of, text_of
from tests.support.http_source import NO_SESSION, HttpSource


@pytest.fixture(scope="module")
def remote():
    with closing(HttpSource()) as source:
        yield source


@pytest.fixture(scope="module")
def self_signed(tmp_path_factory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = serialization.Encoding.PEM
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    with closing(HttpSource(context)) as source:
        yield source


@pytest.fixture(scope="module")
def gateway(serve_shared, remote, self_signed, tmp_path_factory):
    def source(name, path, extra=""):
        return f'[sources.{name}]\nurl = "{remote.url}/{path}"\nprefix = "{name}_"\n{extra}\n'

    config = source("mcp", "mcp") + source("sse", "sse")
    config += "".join(source(f"s{status}", status) for status in (200, 404, 405, 500))
    config += "".join(source(f"sse{status}", status, 'transport = "sse"') for status in (200, 405))
    config += f'[sources.untrusted]\nurl = "{self_signed.url}/mcp"\n'
    script = tmp_path_factory.mktemp("script") / "run"
    script.write_text("#!/no/such/python\n")
    script.chmod(0o755)
    config += f'[sources.script]\ncommand = "{script}"\n'
    config += source("plain", "401", 'oauth = { client_id = "a", client_secret = "b", issuer = "http://id.invalid" }')
    return serve_shared(config)


def act(gateway, source="mcp", **arguments):
    return gateway.call(f"{source}_act", {"unique": uuid.uuid4().hex, **arguments})


def error(code):
    return {"error": {"code": code, "message": "its own words"}}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("s200", "it answered HTTP 200 with text/plain, which is not MCP. Check its url"),
        ("sse200", "it answered HTTP 200 with text/plain, which is not MCP. Check its url"),
        ("sse405", 'it answered HTTP 405. Check its url, or set transport = "http"'),
        ("untrusted", "the certificate of 127.0.0.1"),
        ("script", "the interpreter that"),
        ("s404", "it answered HTTP 404 Not Found. Check its url"),
        ("s405", "it answered HTTP 405 Method Not Allowed. Check its url"),
        ("s500", "it answered HTTP 500 Internal Server Error"),
        ("plain", "`oauth` would send its secret unencrypted. Use https://"),
    ],
)
def test_a_source_that_is_down_names_the_cause(gateway, source, cause):
    assert gateway.source(source)["last_error"].startswith(cause)


@pytest.mark.parametrize("source", ["mcp", "sse"])
@pytest.mark.parametrize(
    ("status", "code"),
    [
        *((status, "source_unavailable") for status in (400, 404, 405, 415, 429)),
        *((status, "outcome_unknown") for status in (408, 500, 502, 503, 504)),
    ],
)
def test_the_status_says_whether_a_call_may_have_run(gateway, source, status, code):
    result = act(gateway, source, status=status)
    assert code_of(result) == code
    assert f"HTTP {status}" in text_of(result)
    assert text_of(act(gateway, source)) == "done"
    assert gateway.source(source)["restarts"] == 0


@pytest.mark.parametrize(
    ("status", "rpc_code", "outcome"),
    [
        (400, -32602, "failed"),
        (400, -32020, "failed"),
        (400, -32022, "failed"),
        (200, -32020, "failed"),
        (400, -32603, "unknown"),
        (500, -32603, "unknown"),
    ],
)
def test_the_servers_own_error_counts_before_the_status(gateway, status, rpc_code, outcome):
    result = act(gateway, status=status, body=error(rpc_code))
    assert gateway.trace(result)["status"] == outcome
    assert "its own words" in text_of(result)


@pytest.mark.parametrize("answer", [(400, NO_SESSION), (400, None), (404, None)])
def test_a_lost_session_costs_one_refused_call(gateway, remote, answer):
    remote.stale_answer = answer
    remote.sessions.clear()
    remote.ran.clear()
    result = act(gateway)
    # The gateway may have found out first, by a listing.
    assert (code_of(result), len(remote.ran)) in [("source_unavailable", 0), (None, 1)]
    assert text_of(act(gateway)) == "done"


def test_a_source_whose_proxy_has_lost_it_is_down_and_gets_no_calls(gateway, remote):
    remote.outage = 502
    act(gateway)
    eventually(lambda: gateway.source("mcp")["state"] == "down")
    result = act(gateway)
    assert (code_of(result), receipt_of(result)) == ("source_unavailable", None)
    remote.outage = None
    eventually(lambda: text_of(act(gateway)) == "done")
    assert "Traceback" not in gateway.log
