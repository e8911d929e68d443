"""A receiver of notices, which checks each one with the Standard Webhooks library."""

from standardwebhooks import Webhook

from tests.support.gateway import eventually
from tests.support.rest import RestApi

PATH = "/hook/path-that-is-secret"
SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


class Receiver(RestApi):
    def config(self, *events):
        on = f"on = {list(events)}" if events else ""
        return f'\n[[notify]]\nurl = "{self.url}{PATH}"\nsecret = "{SECRET}"\n{on}\n'

    def notices(self, count):
        eventually(lambda: len(self.received) >= count)
        return [Webhook(SECRET).verify(each.body, dict(each.headers)) for each in self.received]

    @property
    def ids(self):
        return [each.headers["webhook-id"] for each in self.received]
