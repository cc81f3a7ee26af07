"""One S3 bucket in memory, on loopback, that misbehaves on request. It has no bulk delete and no uploads in parts."""

import contextlib
import hashlib
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.busy_until, self.slow_downs, self.downloads_to_break = {}, 0, 0, 0

    def put(self, key, body=b""):
        self.objects[key] = body, time.time()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), breaks=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:len(body) // 2] if breaks else body)
        if breaks:
            time.sleep(6)
            self.close_connection = True

    def serve(self):
        bucket, url = self.server, urlsplit(self.path)
        key, sent = url.path.removeprefix("/bucket").lstrip("/"), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if time.monotonic() < bucket.busy_until:
            bucket.slow_downs += 1
            self.reply(503, b"<Error><Code>SlowDown</Code></Error>")
        elif self.command == "POST":
            self.reply(501, b"<Error><Code>NotImplemented</Code></Error>")
        elif self.command == "PUT":
            bucket.put(key, sent)
            self.reply(200, headers={"ETag": etag(sent)})
        elif self.command == "DELETE":
            bucket.objects.pop(key, None)
            self.reply(204)
        elif not key:
            self.list(parse_qs(url.query)["prefix"][0])
        elif key in bucket.objects:
            self.get(key, *bucket.objects[key])
        else:
            self.reply(404)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def list(self, prefix):
        entries = "".join(f"<Contents><Key>{key}</Key><Size>{len(body)}</Size>"
                          f"<LastModified>{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(written))}</LastModified></Contents>"
                          for key, (body, written) in list(self.server.objects.items()) if key.startswith(prefix))
        self.reply(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    def get(self, key, body, written):
        headers, wanted = {"ETag": etag(body), "Last-Modified": formatdate(written, usegmt=True)}, self.headers.get("Range")
        if wanted:
            first, last = map(int, re.findall(r"\d+", wanted))
            headers["Content-Range"], body = f"bytes {first}-{last}/{len(body)}", body[first:last + 1]
        breaks = self.command == "GET" and "files/" in key and self.server.downloads_to_break > 0
        self.server.downloads_to_break -= breaks
        self.reply(206 if wanted else 200, body, headers, breaks)


def etag(body):
    return f'"{hashlib.sha256(body).hexdigest()}"'


@contextlib.contextmanager
def fake_s3():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
