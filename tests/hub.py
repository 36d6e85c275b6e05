"""A small stand-in for the Hub, on the loopback address."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from posixpath import dirname
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "letmein"
UPLOADING = {
    "^/api/repos/create": "create",
    "^/api/validate-yaml": "validate",
    "^/api/models/(.+)/preupload/": "sort",
    r"\.git/info/lfs/objects/batch": "batch",
    "^/large/(.+)": "store",
    "^/api/models/(.+)/commit/": "commit",
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}  # (repository, revision or commit) -> (commit, files)
        self.gated = set()
        self.dropping = set()  # files whose downloads are cut off
        self.faults = []  # of (a pattern for the method and the path, a status): each answers one request
        self.downloads = []  # of whole files
        self.private = set()
        self.large = {}  # the uploaded large files, by their hash
        self.uploads = []  # their sizes, as they arrive
        self.room = None  # for so many more large files
        self.lock = threading.Lock()
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr((repository, revision, files)).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if fault := next((own for own in self.server.faults if re.search(own[0], f"{self.command} {path}")), None):
            self.server.faults.remove(fault)
            return self.answer(fault[1], Retry_After=0)
        if self.command in ("POST", "PUT") and (
            route := next((own for own in UPLOADING if re.search(own, path)), None)
        ):
            return self.upload(UPLOADING[route], re.search(route, path))
        listing = re.fullmatch(r"/api/(?:models/)?(.+?)(?:/(?:revision|tree|paths-info)/([^/]+)(?:/(.+))?)?", path)
        match = listing or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)
        repository, revision, name = match.groups() if match else (None, None, None)
        if (repository, "main") not in self.server.commits:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if (repository, revision or "main") not in self.server.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.commits[repository, revision or "main"]
        if "/tree/" in path or "/paths-info/" in path:
            return self.answer(200, json.dumps(self.entries(files, name)).encode())
        if listing:
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            info["private"] = repository in self.server.private
            return self.answer(200, json.dumps(info).encode())
        if repository in self.server.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, X_Error_Code="GatedRepo")
        if name not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X_Repo_Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, files[name][int(wanted[1]) : int(wanted[2]) + 1], **headers)
        if self.command == "GET" and name in self.server.dropping:
            part = b"" if "Range" in self.headers else files[name][:1000]
            return self.answer(200, part, **{"Content-Length": len(files[name])}, **headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(200, files[name], **headers)

    def entries(self, files, folder):
        found = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        found += [{"type": "directory", "path": own, "oid": "0"} for own in {*map(dirname, files)} - {""}]
        if self.command == "POST":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return [own for own in found if own["path"] in asked]
        if "recursive=true" in self.path.lower():
            return [own for own in found if own["path"].startswith(f"{folder}/" if folder else "")]
        return [own for own in found if dirname(own["path"]) == (folder or "")]

    def upload(self, name, match):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if name != "store" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401)
        found = getattr(self, name)(body, *match.groups())
        return self.answer(400) if found is None else self.answer(200, json.dumps(found).encode())

    def create(self, body):
        asked = json.loads(body)
        repository = f"{asked['organization']}/{asked['name']}"
        if (repository, "main") not in self.server.commits:
            self.server.publish(repository, {})
            self.server.private |= (
                {repository} if asked.get("private") or asked.get("visibility") == "private" else set()
            )
        return {"url": f"{self.server.address}/{repository}"}

    def validate(self, body):
        return {}

    def sort(self, body, repository):
        modes = {own["path"]: "lfs" if own["size"] > 20_000 else "regular" for own in json.loads(body)["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, body):
        objects = json.loads(body)["objects"]
        for own in (own for own in objects if own["oid"] not in self.server.large):
            own["actions"] = {"upload": {"href": f"{self.server.address}/large/{own['oid']}"}}
        return {"objects": objects}

    def store(self, body, digest):
        with self.server.lock:
            if self.server.room == 0:
                return None
            self.server.room = self.server.room and self.server.room - 1
            self.server.large[digest] = body
            self.server.uploads.append(len(body))
        return {}

    def commit(self, body, repository):
        files = dict(self.server.commits[repository, "main"][1])
        for line in map(json.loads, body.splitlines()):
            own = line["value"]
            if line["key"] == "deletedFile":
                del files[own["path"]]
            elif line["key"] != "header":
                files[own["path"]] = self.server.large[own["oid"]] if "oid" in own else base64.b64decode(own["content"])
        commit = self.server.publish(repository, files)
        return {"commitOid": commit, "commitUrl": f"{self.server.address}/{repository}/commit/{commit}"}

    do_HEAD = do_POST = do_PUT = do_GET


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}
