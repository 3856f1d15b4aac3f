"""As much of the hub's API as a download needs, serving one folder on this machine."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REVISION = "1" * 40


@contextmanager
def serving(folder, is_gated=False):
    """Yields the address for HF_ENDPOINT, and a list that gains the name of each file that is sent."""
    files, sent = {file.name: file.read_bytes() for file in folder.iterdir()}, []
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            body = json.dumps(tree).encode() if "/tree/" in path else files.get(name, b"")
            is_refused = is_gated and "Authorization" not in self.headers
            self.send_response(401 if is_refused else 200 if body else 404)
            if is_refused:
                self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", digests.get(name, "none"))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                if name in files:
                    sent.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
