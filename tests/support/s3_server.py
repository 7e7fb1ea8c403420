"""moto's S3 server on loopback, behind a layer that logs requests and injects faults. Prints its port.

`PUT /_faults/<bucket>` sets the bucket's faults, which `buckets.Fault` describes. `GET /_log/<bucket>` returns its log.
"""

import contextlib
import io
import json
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections import defaultdict

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

moto = create_backend_app("s3")
faults, logs, changed = defaultdict(list), defaultdict(list), threading.Condition()


def application(environ, start_response):
    request = Request(environ)
    first, _, rest = request.path[1:].partition("/")
    body = request.get_data()
    if first == "_faults":
        with changed:
            faults[rest] = json.loads(body)
            changed.notify_all()
        response = Response()
    elif first == "_log":
        response = Response(json.dumps(logs[rest]))
    else:
        response = answer(environ | {"wsgi.input": io.BytesIO(body)}, request, first, rest, body)
    return response(environ, start_response)


def answer(environ, request, bucket, key, body):
    method = "COPY" if "x-amz-copy-source" in request.headers else request.method
    line = f"{method} {key}?{request.query_string.decode()}"
    if line == "POST ?delete":
        line = "DELETE " + " ".join(re.findall("<Key>(.*?)</Key>", body.decode()))
    fault = fault_for(bucket, line)
    action = fault and fault["action"]
    record = {"line": line, "fault": action, "sent": len(body), "received": 0}
    logs[bucket].append(record)
    if action == "hold":
        with changed:
            changed.wait_for(lambda: not any(other is fault for other in faults[bucket]))
    if action == "kill":
        for pid in fault["pids"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with changed:  # Nothing that the dead have sent since may take effect.
            faults[bucket] = [{"pattern": "", "action": "cut", "after": 0, "times": None}]
    if action in ("kill", "cut"):
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return Response(status=500)
    if isinstance(action, int):
        return Response(fault["text"], status=action)
    response = Response.from_app(moto, environ, buffered=True)
    record["received"] = len(response.get_data())
    if action == "cut answer":
        response.response = half_of(response.get_data(), environ["werkzeug.socket"])
    return response


def fault_for(bucket, line):
    with changed:
        for fault in faults[bucket]:
            if re.match(fault["pattern"], line):
                fault["after"] -= 1
                if fault["after"] < 0 and (fault["times"] is None or -fault["after"] <= fault["times"]):
                    return fault
    return None


def half_of(data, connection):
    if data:
        yield data[: len(data) // 2]
    connection.shutdown(socket.SHUT_RDWR)


class Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True


if __name__ == "__main__":
    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=Handler)
    print(server.port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # Until the process that started it ends.
