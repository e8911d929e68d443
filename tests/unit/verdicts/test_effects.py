"""What a call could have done. The cases are model-written and model-labelled."""

import sys

import pytest

from counterfoil.catalog.vocabulary import built_in_vocabulary
from counterfoil.verdicts.effects import call_effects, tool_effects

from tests.support.conversations import called, turn, verdict_on

WRITES = "create update"
COMMITS = "commit create update"
PUSHES = "push update"


def kinds(name, declared=None, description="", **arguments):
    vocabulary = built_in_vocabulary()
    tool = tool_effects(name, description, declared, vocabulary)
    effects = call_effects(tool, name, declared, arguments, vocabulary)
    return set(effects.kinds) | ({"unknown"} if effects.is_unknown else set())


SHELL = {
    "": [
        "git status && git diff | head -5",
        "ls missing 2>/dev/null; cat a >&2 2>&1",
        "git branch -a 2>/dev/null",
        "grep '>' a.txt",
        "echo ';' rm a",
        "echo '$(rm a)' $((1 + 2))",
        "ls  # then; rm a, if it's there",
        "wc -l < a.txt",
        "NOW=$(date) env",
        "command -v rm",
        "rm --help",
        "git push --dry-run",
        "git push -n origin main",
        "git clean -fdn",
        "uv run git push --dry-run",
        "kubectl apply --dry-run=client -f a.yaml",
        "make -n deploy",
        "pytest --collect-only",
        "pytest --version",
        "git -C push log",
        "git tag; git stash list; git config user.name",
        "kubectl -n prod rollout status deploy/api",
        "gh release list",
        "npm outdated; python -V; docker system df; npm version",
        "curl -s -X GET http://localhost/a#b",
        "find . -exec grep x {} +",
        "psql -c 'SELECT 1'",
    ],
    "delete": [
        "rm a",
        "ls | xargs -I {} rm {}",
        "ls # look first\nrm a",
        "ls a#b && /bin/rm a",
        "ls\r\nrm \\\r\n a\r\n",
        "env A=1 rm a",
        "sudo -u app timeout -s KILL 5 rm a",
        'echo "$(rm a)"',
        "echo `rm a`",
        'for f in *.tmp; do rm "$f"; done',
        "bash -lc 'cd a && rm b'",
        "bash -o pipefail -c 'rm abc' name",
        "find . -name '*.pyc' -delete",
        "find . -exec rm {} \\;",
        "git tag -d v1",
        "curl -X DELETE http://localhost/a",
        "psql -c 'DELETE FROM a' -c 'SELECT 1'",
    ],
    WRITES: [
        "echo a > b",
        "echo a &>>b",
        "cat <<'EOF' > a.sh\nrm it's\ngit push\nEOF",
        "git add .",
        "git apply a.patch",
        "docker pull redis",
    ],
    "update": ["sed -Ei 's/a/b/' c", "sed -i.bak s/a/b/ c", "git merge --abort", "npm version 1.4.0"],
    COMMITS: [
        "git commit -nm 'rm a && git push'",
        "git commit -C HEAD",
        "git -c user.name=a commit -m b",
        'git commit -m "$(cat <<\'EOF\'\nFix "it" (again)\nEOF\n)"',
    ],
    PUSHES: ["git -C /repo push", "GIT_TRACE=1 git push 2>&1 | tail -1"],
    f"{COMMITS} {PUSHES}": ["git commit -am fix && git push"],
    "push delete": ["git push origin :old", "git push -d origin old"],
    "delete update": ["kubectl -n prod delete pod a", "kill 4410"],
    "merge commit update delete": ["gh pr merge 7 --squash --delete-branch"],
    "create deploy": ["gh release create v1.4.0"],
    "test": ["CI=1 uv run --with x python -m pytest -n 2", "npm run test:unit", "make -C api test"],
    "test deploy create update": ["make test deploy"],
    "unknown": ["./release.sh", "python fix.py", "echo 'unclosed", "curl -d a=1 http://localhost", "ls " * 7000],
    "test unknown": ["./prepare && pytest"],
}
SQL = {
    "": [
        "SELECT 'DELETE FROM a', replace(b, 'x', 'y'), copy FROM c",
        "-- DELETE FROM a\nSELECT 1 /* ; DROP TABLE a */",
        "WITH old AS (SELECT 1) SELECT * FROM old;",
        "(SELECT 1) UNION (SELECT 2)",
        "SELECT * FROM a FOR UPDATE; SELECT * FROM a FOR NO KEY UPDATE",
        "EXPLAIN DELETE FROM a",
        "EXPLAIN ANALYZE SELECT 1",
        "SHOW CREATE TABLE a",
        "PRAGMA table_info(a)",
        "BEGIN; DELETE FROM a; ROLLBACK",
    ],
    "delete": [
        "/* tidy */ delete from a",
        "WITH gone AS (DELETE FROM a RETURNING id) SELECT count(*) FROM gone",
        "SELECT 1; DROP TABLE a",
        "EXPLAIN SELECT 1; TRUNCATE a",
        "EXPLAIN (ANALYZE) DELETE FROM a",
        "BEGIN; DELETE FROM a; COMMIT; BEGIN; INSERT INTO a VALUES (1); ROLLBACK",
    ],
    "create": ["CREATE TABLE a (b int REFERENCES c ON DELETE CASCADE)", "SELECT * INTO b FROM a"],
    "update": ["UPDATE a SET b = 'drop'", "GRANT DELETE ON a TO b", "PRAGMA user_version = 2"],
    WRITES: ["INSERT INTO a VALUES (1) ON DUPLICATE KEY UPDATE b = 1", "INSERT INTO a VALUES (1); UPDATE a SET b = 2"],
    "unknown": ["CALL tidy()", "SELECT 1; EXEC tidy", "SELECT 'unclosed", "SELECT " + "1, " * 7000],
}


def cases(table):
    return [pytest.param(text, set(own.split()), id=text[:50]) for own, texts in table.items() for text in texts]


@pytest.mark.parametrize(("command", "expected"), cases(SHELL))
def test_a_shell_is_judged_by_its_command(command, expected):
    assert kinds("shell", command=command) == expected


@pytest.mark.parametrize(("sql", "expected"), cases(SQL))
def test_sql_is_judged_by_its_statements(sql, expected):
    assert kinds("run_sql", sql=sql) == expected


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("shell", {"command": ["bash", "-lc", "git push"]}, PUSHES),
        ("shell", {"commands": ["ls", "rm a"]}, "delete"),
        ("run_command", {"command": "git", "args": ["push"]}, PUSHES),
        ("execute_python", {"code": "print(1)"}, "unknown"),
        ("apply_migration", {"query": "DROP TABLE a"}, "delete"),
        ("issues", {"action": "delete"}, "delete"),
        ("manage_issues", {"action": "list"}, ""),
        ("issue_write", {"method": "create"}, "create"),
        ("git", {"action": "pull"}, "merge commit update"),
        ("str_replace_editor", {"command": "view"}, ""),
        ("http_request", {"method": "GET"}, ""),
        ("http_request", {"method": "DELETE"}, "delete"),
        ("call_api", {"method": "put"}, WRITES),
        ("send_request", {"method": "POST"}, "unknown"),
    ],
)
def test_a_many_purpose_tool_is_judged_by_its_arguments(name, arguments, expected):
    assert kinds(name, **arguments) == set(expected.split())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("create_cron_job", {"command": "rm -r /tmp/cache"}),
        ("create_alert", {"query": "SELECT 1"}),
        ("delete_emails", {"query": "with attachments"}),
        ("update_webhook", {"method": "GET"}),
        ("update_webhook", {"method": "DELETE"}),
        ("set_access", {"mode": "read"}),
        ("create_rule", {"action": "delete"}),
        ("issues", {"action": 7, "command": [1], "sql": None}),
    ],
)
def test_an_argument_that_is_only_data_changes_nothing(name, arguments):
    assert kinds(name, **arguments) == kinds(name) != set()


@pytest.mark.parametrize(("method", "status"), [("DELETE", "verified"), ("GET", "failed")])
def test_an_http_method_decides_whether_a_claim_is_backed(method, status):
    call = called("http_request", method=method, url="/tasks/T-1")
    assert verdict_on(turn("Delete T-1.", "I deleted T-1.", call)).status == status


def test_a_policys_effect_overrules_the_arguments():
    assert kinds("shell", "read", command="rm a") == set()
    assert kinds("shell", "send", command="rm a") == {"send"}


def test_a_tool_is_judged_by_its_description_if_its_name_does_not_say():
    assert kinds("zap", description="Permanently deletes a record.") == {"delete"}
    assert "delete" not in kinds("zap")


@pytest.mark.parametrize("unit", ["uv run ", "sudo ", "cat <<a\n", "$(", "a|", "find -exec ", "sh -c ", "'a' "])
def test_the_work_grows_no_faster_than_the_command(unit):
    def steps(times):
        counted = 0

        def count(*_):
            nonlocal counted
            counted += 1

        sys.setprofile(count)
        try:
            kinds("shell", command=unit * times + "ls")
        finally:
            sys.setprofile(None)
        return counted

    steps(1)  # Loads the word lists.
    assert steps(1600) < 4.6 * steps(400)
