"""A stand-in for wandb's server on a loopback port: just enough for the real client to start and resume."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """With a `status` other than 200 it refuses every request, and quotes its credentials in doing so."""

    def __init__(self, status=200):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.url = status, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.history, self.run_ids = 0, [], set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        if lines := request.get("files", {}).get("wandb-history.jsonl"):
            self.history[lines["offset"] :] = lines["content"]
        variables = request.get("variables") or {}
        project = {"name": "moe", "entity": {"name": "team"}}
        bucket = {"id": "1", "name": variables.get("name"), "historyLineCount": len(self.history)}
        match request.get("operationName"):
            case "UpsertBucket":
                self.run_ids.add(variables.get("name"))
                return {"data": {"upsertBucket": {"bucket": bucket | {"project": project}}}}
            case "RunResumeStatus" if self.history:
                bucket |= {"historyTail": json.dumps(self.history[-1:]), "eventsTail": "[]"}
                bucket |= {"summaryMetrics": self.history[-1], "config": "{}", "wandbConfig": '{"t": {}}'}
                bucket |= {"logLineCount": 0, "eventsLineCount": 0}
                return {"data": {"model": project | {"bucket": bucket}}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
                return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return {"data": {}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        server.requests += 1
        if server.status != 200:
            answer = {"errors": [{"message": f"refused {self.headers.get('Authorization')}"}]}
        else:
            answer = server.answer(json.loads(body) if self.command == "POST" else {})
        text = json.dumps(answer).encode()
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_GET = do_POST

    def log_message(self, *args):
        pass
