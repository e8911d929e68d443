"""Which URLs and addresses from outside are accepted."""

from counterfoil_admin.console.signin import safe_next
from counterfoil_admin.oauth import clients, documents


def test_which_redirect_uris_can_be_registered():
    good = "https://a.example/cb?x=1 http://[::1]:80/ cursor://anysphere.cursor-mcp/oauth/callback com.example.app:/cb"
    bad = (
        "javascript:alert(1) JavaScript://a/%0aalert(1) data:text/html,x file:///etc/passwd /cb https:///cb "
        "http://a.example/cb http://localhost.a.example/ http://localhost:1@a.example/ https://a.example/cb# "
        "https://a.example\\@b.example/ https://ä.example/ http://localhost:99999/"
    )
    assert [uri for uri in good.split() if clients.why_not_a_redirect(uri)] == []
    assert [uri for uri in bad.split() if not clients.why_not_a_redirect(uri)] == []


def test_a_redirect_uri_matches_exactly_but_for_a_loopback_port():
    for host in ("localhost", "127.0.0.1", "[::1]"):
        assert clients.redirect_matches(f"http://{host}:1/cb", f"http://{host}:2/cb")
        assert clients.redirect_matches(f"http://{host}/cb", f"http://{host}:2/cb")
    for asked in ("http://127.0.0.1/cb", "http://localhost/cb/", "http://localhost/cb?x", "http://localhost/CB"):
        assert not clients.redirect_matches("http://localhost/cb", asked)
    assert not clients.redirect_matches("https://a.example/cb", "https://a.example:8443/cb")


def test_signing_in_leads_only_to_our_own_pages():
    for target in ("/console/tools/git_add?tab=1", "/oauth/authorize?client_id=a%2Fb"):
        assert safe_next(target) == target
    for target in (
        "//a.example",
        "/\\a.example",
        "https://a.example",
        "/console/..//a",
        "/console\n",
        "/console/link/x",
    ):
        assert safe_next(target) == "/console"


def test_only_public_addresses_pass_the_guard():
    private = (
        "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 192.0.0.9 224.0.0.1 :: ::1 fe80::1 "
        "fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    )
    assert [address for address in private.split() if documents.is_public(address)] == []
    assert documents.why_not_addresses(["8.8.8.8", "2606:4700::1", "64:ff9b::8.8.8.8"], False) is None
    assert documents.why_not_addresses(["8.8.8.8", "10.0.0.1"], False)
    assert documents.why_not_addresses(["10.0.0.1"], True) is None


def test_which_urls_can_be_client_ids():
    assert documents.why_not_url("https://a.example/client.json", False) is None
    bad = "https://a.example/ https://a.example/a/%2e%2e/b https://u@a.example/c https://a.example/c#d https://[::1]/c"
    assert [url for url in (*bad.split(), "https://localhost/c") if not documents.why_not_url(url, False)] == []
    assert documents.why_not_url("http://a.example/client.json", True)
