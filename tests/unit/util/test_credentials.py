import pytest

from counterfoil.util.credentials import find_credentials


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("export API_TOKEN=abcd && make", "abcd"),
        ("DEBUG=1\nSTRIPE_KEY='two words'\n", "two words"),
        ('{"stdout": "A=1\\nDB_PASSWORD=letmein\\nB=2"}', "letmein"),
        ("database:\n  password: letmein\n", "letmein"),
        ('SECRET_KEY = "d!jango"', "d!jango"),
        ('curl -H "Authorization: Bearer abcdef" http://h', "abcdef"),
        ('curl -d "{\\"password\\": \\"letmein\\"}" http://h', "letmein"),
        ("curl -H 'X-Api-Key: k3y-1' http://h", "k3y-1"),
        ("curl 'http://h/?a=1&access_token=abcdef&b=2'", "abcdef"),
        ("curl -s -u ann:letmein http://h", "letmein"),
        ("psql postgres://ann:letmein@h/db", "letmein"),
        ("mysql -u ann -pletmein db", "letmein"),
        ("login --password letmein --user ann", "letmein"),
        ("My password is hunter2.", "hunter2"),
        ("Use ghp_" + "a1" * 18, "ghp_" + "a1" * 18),
        ("id AKIA" + "A" * 16, "AKIA" + "A" * 16),
        ("-----BEGIN EC PRIVATE KEY-----\n" + "Qk" * 20 + "\n[cut", "Qk" * 20),
    ],
)
def test_a_secret_is_found(text, secret):
    assert find_credentials(text) == {secret}


@pytest.mark.parametrize(
    "text",
    [
        "I fixed the token refresh, and the password is checked now.",
        "Changed the password: users must sign in again.",
        "connect(password=self.password, token=None)",
        "token = read_token(path)\nsecret: string;",
        "export API_TOKEN=$TOKEN max_tokens=4096 page_token=abc123",
        "mkdir -p build && git push -u origin sk-fix-the-long-branch-name",
        "12 passed in 0.3s",
    ],
)
def test_prose_and_code_are_left_alone(text):
    assert find_credentials(text) == set()
