import pytest

from tests.support.apis import ChainedConversation, MessagesConversation, ResponsesConversation
from tests.support.chat import Chat, chat_config
from tests.support.model import ScriptedModel


@pytest.fixture(scope="module")
def model():
    model = ScriptedModel()
    yield model
    model.close()


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared, model):
    return serve_shared(chat_config(model))


@pytest.fixture
def chat(tasks, model):
    chat = Chat(tasks, model)
    yield chat
    if tasks.config.read_text() != chat_config(model):
        chat.configure()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def either(request, chat):
    chat.streams = request.param
    return chat


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


@pytest.fixture(
    params=[MessagesConversation, ResponsesConversation, ChainedConversation], ids=lambda each: each.__name__
)
def api(request, chat, streams):
    """A conversation in one of the other dialects, with a model that thinks."""
    conversation = request.param(chat.gateway, streams, chat.token)
    conversation.fields |= conversation.thinking
    with conversation.http:
        yield conversation
