import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HELD, NEWER = "a" * 40, "b" * 40
FIND = "from kvferry.models.model import find_model; print(find_model('org/model').folder)"


@contextmanager
def mirror(names, announced):
    """It has those files at the commit HELD alone, whichever it announces."""
    tree = [{"type": "file", "oid": name, "size": 2, "path": name} for name in names]
    pages = {
        "/api/models/org/model/revision/main": {"id": "org/model", "sha": announced},
        f"/api/models/org/model/tree/{HELD}": tree,
    } | {f"/org/model/resolve/{at}/{name}": {} for name in names for at in ("main", HELD)}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            body = json.dumps(pages.get(path)).encode()
            self.send_response(200 if path in pages else 404)
            if path not in pages:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", HELD)
            self.send_header("ETag", sha1(Path(path).name.encode()).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def found(url, cache, offline=False):
    hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline))}
    hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    output = subprocess.check_output([sys.executable, "-c", FIND], env=os.environ | hub, text=True)
    folder = Path(output.strip())
    return folder.name, {file.name for file in folder.iterdir()}


def test_a_mirror_that_announces_a_newer_commit_gives_the_one_that_it_has(tmp_path):
    names = {"config.json", "tokenizer.json"}
    with mirror(names, announced=NEWER) as url:
        assert found(url, tmp_path) == (HELD, names)
    assert found(url, tmp_path, offline=True) == (HELD, names)


def test_a_repository_needs_no_config(tmp_path):
    with mirror({"tokenizer.json"}, announced=HELD) as url:
        assert found(url, tmp_path) == (HELD, {"tokenizer.json"})
    assert found(url, tmp_path, offline=True) == (HELD, {"tokenizer.json"})
