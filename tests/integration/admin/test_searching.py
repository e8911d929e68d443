"""What a search of traces and runs finds, through the admin API."""

from tests.support.gateway import id_of
from tests.support.oauth import App, Visitor


def test_a_search_takes_each_word_from_its_start_and_a_number_whole(tasks):
    def found(search, **more):
        return [trace["id"] for trace in tasks.get("/traces", search=search, client=tasks.client_id, **more)["items"]]

    one = id_of(tasks.call("delete_task", {"task_id": "T-1"}, headers={"Counterfoil-Subject": "ann@example.test"}))
    ten = id_of(tasks.call("delete_task", {"task_id": "T-10"}))
    odd = id_of(tasks.call("act", {"text": 'see\nQ-7, 50% "Zoë" C:\\temp', "password": "hunter2hunter2"}))
    made = id_of(tasks.call("act", {"reply": {"content": [{"type": "text", "text": "Made N-5."}]}}))

    assert found("t-1") == found("T-1 DELET") == found("ann@example") == found(one) == found(one[:-3]) == [one]
    assert found("delete") == [ten, one]
    assert [found(word) for word in ("Q-7", "50%", "ZOË", '"Zoë"', "C:\\temp")] == [[odd]] * 5
    assert found("N-5") == [made]
    assert [found(word) for word in ("elete", "5_%", "T-1 act", "hunter2", "(", ".*")] == [[]] * 6
    assert (found("T-1", tool="delet"), found("T-1", tool="delet", loose="true")) == ([], [one])
    assert tasks.get("/stats", search="T-10", client=tasks.client_id)["by_tool"] == {"delete_task": 1}
    assert tasks.api("GET", "/traces", search="a " * 11).status_code == 422


def test_runs_are_found_by_their_task_or_answer(tasks):
    runs = [tasks.open_run(task=task) for task in ("Lösche T-1.", "Delete T-12.")]
    tasks.finish(runs[0])
    tasks.finish(runs[1], "Nothing to report.")
    searches = ("T-1", "Lösche", "report", runs[1])
    found = [tasks.get("/runs", search=words, client=tasks.client_id)["items"] for words in searches]
    assert [[run["id"] for run in each] for each in found] == [runs[:1], runs[:1], runs[1:], runs[1:]]


def test_an_application_is_found_by_its_name_and_by_nothing_else_that_it_registered(tasks):
    app = App(tasks, client_name="Helpful Desk")
    tasks.call("look", token=app.connect(Visitor.operator(tasks), scope="mcp")["access_token"])
    for path in ("/traces", "/clients", "/tokens", "/consents"):
        found = [len(tasks.get(path, search=words)["items"]) for words in ("helpful", "callback")]
        assert found == [1, 0], path
    assert tasks.api("DELETE", "/consents/grant_1").status_code == 404
