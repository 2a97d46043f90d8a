"""Read what the real wandb client wrote to disk, or sent to a stand-in server on loopback."""

import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7


def offline_records(folder):
    """A .wandb file is a LevelDB log: blocks of records, some split over several blocks."""
    [path] = folder.glob("*.wandb")
    content, position, pending = path.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(content):
        if _BLOCK - position % _BLOCK < _HEADER:
            position += _BLOCK - position % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + _HEADER : position + _HEADER + length]
        position += _HEADER + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_rows(folder):
    return [as_dict(r.history.item) for r in offline_records(folder) if r.HasField("history")]


class StandIn(ThreadingHTTPServer):
    """Enough of W&B for runs to start, stream their history and resume."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories, self.stalls_uploads = {}, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, query, variables):
        name = variables.get("name")
        project = {"id": "p", "name": "finetune-app", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            name = name or next(iter(self.histories))
            self.histories.setdefault(name, [])
            bucket = {"id": "b", "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            rows = self.histories.get(name)
            bucket = rows and {
                "id": "b",
                "name": name,
                "config": "{}",
                "summaryMetrics": "{}",
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(rows[-1])]),
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket or None}}
        if "viewer" in query.lower():
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}"}}
        return {"project": None}  # no artifacts


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        reply = {}
        if self.server.stalls_uploads and "createArtifact" in request.get("query", ""):
            self.send_error(503)  # which the client retries for as long as it may
            return
        if self.path.endswith("/file_stream"):
            if history := request.get("files", {}).get("wandb-history.jsonl"):
                rows = self.server.histories[self.path.split("/")[-2]]
                rows[history["offset"] :] = map(json.loads, history["content"])
        elif "createArtifact" in request["query"] or "createRunFiles" in request["query"]:
            reply = {"errors": [{"message": "this stand-in stores no files"}]}
        else:
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
