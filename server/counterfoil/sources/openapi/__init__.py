"""A source that is a REST API, with a tool for each operation of its OpenAPI document.

`document.py` parses the document, `operations.py` turns it into tools, `requests.py` turns a call into an HTTP request,
and `responses.py` turns the answer into a result. Only `connection.py` and `credentials.py` do any I/O.
"""
