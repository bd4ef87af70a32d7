"""A web service that answers with the headers and the hash of the body that it got.

.../download sends the file `large`, and .../too-large answers 413 and closes, with the body unread.
"""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def body_parts(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def start_answer(self, length):
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_GET(self):
        if self.path.endswith("/download"):
            self.start_answer(Path("large").stat().st_size)
            with open("large", "rb") as file:
                shutil.copyfileobj(file, self.wfile)
            return
        if self.path.endswith("/too-large"):
            self.send_error(413)
            return
        digest = hashlib.sha256()
        for part in self.body_parts():
            digest.update(part)
        headers = {name: ",".join(self.headers.get_all(name)) for name in self.headers}
        answer = json.dumps({**headers, "sha256": digest.hexdigest()}).encode()
        self.start_answer(len(answer))
        self.wfile.write(answer)

    do_PUT = do_GET


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"127.0.0.1:{server.server_port} is open")
server.serve_forever()
