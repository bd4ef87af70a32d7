"""A small site: git's own HTTP backend, an npm registry, and a page with events and a WebSocket.

It appends each request's method and path, as they came, to the file `requests`.
"""

import base64
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

# The image holds back the page's load event until the script has finished.
PAGE = b"""<!doctype html><link rel=icon href=data:,><p id=seen></p><img src=/held><script>
const next = (source, name) => new Promise((resolve, reject) => {
  source.addEventListener(name, event => resolve(event.data), {once: true});
  source.onerror = reject;
});
(async () => {
  const socket = new WebSocket(`wss://${location.host}/socket`, 'jobs');
  await next(socket, 'message');
  socket.send('echo');
  const seen = [await next(socket, 'message')];
  const events = new EventSource('/events');
  seen.push(await next(events, 'message'));
  const second = next(events, 'message');
  fetch('/heard');
  seen.push(await second);
  events.close();
  return [...seen, performance.getEntriesByType('navigation')[0].nextHopProtocol].join(' ');
})().catch(() => 'failed').then(text => {
  document.getElementById('seen').textContent = text;
  fetch('/finished');
});
</script>"""

packages, tarballs = {}, {}
heard, finished = threading.Semaphore(0), threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(parts)

    def answer(self, body=b"", kind="text/html", status=200):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def git(self):
        path, _, query = self.path.removeprefix("/git").partition("?")
        environment = {
            "GIT_PROJECT_ROOT": str(Path.cwd()),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        output = subprocess.check_output(
            ["/usr/bin/git", "http-backend"], input=self.body(), env=environment
        )
        head, _, body = output.partition(b"\r\n\r\n")
        self.answer(body, head.decode().partition("Content-Type: ")[2].split("\r\n")[0])

    def registry(self):
        name = unquote(self.path.removeprefix("/npm/"))
        if self.command == "PUT":
            package = packages[name] = json.loads(self.body())
            [tarball] = package.pop("_attachments").values()
            [version] = package["versions"].values()
            tarballs[f"{name}.tgz"] = base64.b64decode(tarball["data"])
            origin = f"{self.headers['X-Forwarded-Proto']}://{self.headers['Host']}"
            version["dist"]["tarball"] = f"{origin}{self.path}.tgz"
            self.answer(b"{}", "application/json", 201)
        elif name in packages:
            self.answer(json.dumps(packages[name]).encode(), "application/json")
        elif name in tarballs:
            self.answer(tarballs[name], "application/octet-stream")
        else:
            self.answer(b"{}", "application/json", 404)

    def events(self):
        """The second is sent only once the page has the first, so a proxy that buffers hangs."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        heard.acquire()
        self.wfile.write(b"data: second\n\n")

    def do_GET(self):
        with open("requests", "a") as log:
            print(self.command, self.path, file=log)
        match self.path.split("/")[1]:
            case "git":
                self.git()
            case "npm":
                self.registry()
            case "events":
                self.events()
            case "heard" | "finished" as signal:
                (heard if signal == "heard" else finished).release()
                self.answer()
            case "held":
                finished.acquire()
                self.answer()
            case "too-large":
                self.close_connection = True
                self.answer(b"too large", status=413)
                # Closing with the body unread would reset the connection.
                self.rfile.read()
            case _:
                self.answer(PAGE)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"127.0.0.1:{server.server_port} is open")
server.serve_forever()
