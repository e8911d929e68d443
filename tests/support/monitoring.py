"""The other ends of monitoring: a scraper, and an OTLP/HTTP receiver on a loopback socket."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, gateway):
        response = gateway.request("GET", "/metrics", headers={"Connection": "close"}).raise_for_status()
        self.text = response.text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        return sum(each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items())

    def counters(self):
        counting = (each for each in self.samples if each.name.endswith(("_total", "_bucket", "_count", "_sum")))
        return {(each.name, *each.labels.items()): each.value for each in counting}


def attributes_of(thing):
    return {each.key: each.value.string_value or each.value.int_value for each in thing.attributes}


class Receiver(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans, self.bodies, self.headers, self.resource = [], b"", None, None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def of_trace(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies += body
        self.server.headers = self.headers
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resource = attributes_of(batch.resource)
            self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
