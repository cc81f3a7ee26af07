"""Disks that misbehave under real nodes: a small one that fills, syncs that fail, and one that loses power."""

import contextlib
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path


@contextlib.contextmanager
def small_disk(mount_point, mebibytes):
    """A path on a file system of this size. It is mounted in a namespace of its own, so it needs no privilege."""
    mount_point.mkdir()
    script = f'mount -t tmpfs -o size={mebibytes}m tmpfs "$0" && echo mounted && read line'
    with subprocess.Popen(["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, mount_point],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{mount_point}")


def failing_syncs(node, path=None):
    """Meanwhile each of the node's syncs of `path`, or of any file, fails with EIO."""
    return _injected(node, "fsync,fdatasync", "error=EIO", path)


def slow_flushes(node, seconds):
    """Meanwhile each sync of a directory takes this long. A flush makes two, and a write to the log none."""
    return _injected(node, "fsync", f"delay_enter={seconds}s")


@contextlib.contextmanager
def _injected(node, calls, fault, path=None):
    command = ["strace", "-f", "-p", str(node.process.pid), "-o", "/dev/null", "-e", f"trace={calls}",
               "-e", f"inject={calls}:{fault}", *(["-P", path] if path else [])]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            yield
        finally:
            tracer.terminate()
            tracer.communicate()


@dataclass
class File:
    now: bytes = b""
    synced: bytes = b""

    def survive(self, path, rng):
        """Unsynced bytes are lost, kept, or torn: kept up to some point and zeros from there."""
        content = rng.choice([self.synced, self.now]) if rng else self.synced
        if content != self.synced and rng.random() < 0.5:
            kept = len(self.synced.rstrip(b"\0"))
            cut = rng.randint(*sorted([kept, len(content.rstrip(b"\0"))]))
            content = content[:cut].ljust(rng.choice([0, len(content)]), b"\0")
        path.write_bytes(content)


@dataclass
class Directory:
    now: dict = field(default_factory=dict)
    synced: dict = field(default_factory=dict)

    def survive(self, path, rng):
        """Each name that changed since the last sync is the old one or the new one."""
        path.mkdir()
        for name in sorted(self.now | self.synced):
            if entry := (rng.choice([self.synced, self.now]) if rng else self.synced).get(name):
                entry.survive(path / name, rng)


class Recording:
    """Every change that one node makes under `root`, as strace shows it, replayed on a disk that keeps only what was synced."""

    CALLS = ("openat,mkdir,write,writev,sendto,pwrite64,pwritev,copy_file_range,sendfile,ftruncate,fallocate,"
             "fsync,fdatasync,rename,renameat,renameat2,unlink,unlinkat,rmdir")

    def __init__(self, root, trace):
        self.root, self.trace, self.disk, self.replies = root, trace, _load(root), 0
        self.launcher = ["strace", "-D", "-f", "--seccomp-bpf", "-y", "-xx", "-s", str(1 << 24), "-o", trace, "-e", f"trace={self.CALLS}"]

    def replay(self):
        """Pauses, with a label, before each sync takes effect and after each HTTP reply begins."""
        begun = {}
        for line in self.trace.read_text().splitlines():
            thread, text = line.split(maxsplit=1)
            if match := re.match(r"(\w+)\((.*?)(?: <unfinished \.\.\.>|\) += .*)$", text):
                call, arguments = match.groups()
                # What a descriptor or a string stands for, in order.
                words = [bytes.fromhex(word.replace("\\x", "")) for word in re.findall(r'[<"]((?:\\x\w\w)*)[>"]', arguments)]
                synced = self._entry(words[0]) if call in ("fsync", "fdatasync") else None
                # A sync covers only what was written before it began.
                begun[thread] = call, arguments, words, synced, synced and type(synced.now)(synced.now)
                if words[0].startswith(b"socket:") and b"".join(words[1:]).startswith(b"HTTP/1.1 "):
                    self.replies += 1
                    yield "a reply"
            if result := re.search(r"\) += (\d+)(<.*>)?$", text):
                call, arguments, words, synced, covered = begun.pop(thread)
                if synced:
                    yield f"the sync of {words[0].decode()}"
                    synced.synced = covered
                else:
                    self._apply(call, arguments, words, int(result[1]))

    def lose_power(self, path, rng):
        """Writes what a restart could find to `path`. Without `rng`, nothing that was not synced is left."""
        self.disk.survive(path, rng)

    def _apply(self, call, arguments, words, result):
        if call in ("openat", "unlinkat"):
            words = [bytes(Path(words[0].decode(), words[1].decode()))]
        parent, name = self._place(words[0])
        if parent is None:
            return
        file = parent.now.get(name)
        numbers = [int(number) for number in re.findall(r", (\d+)", arguments)]
        if call == "openat":
            if "O_CREAT" in arguments:
                file = parent.now.setdefault(name, File())
            if "O_TRUNC" in arguments:
                file.now = b""
        elif call == "mkdir":
            parent.now[name] = Directory()
        elif call in ("unlink", "unlinkat", "rmdir"):
            del parent.now[name]
        elif call == "rename":
            new_parent, new_name = self._place(words[1])
            new_parent.now[new_name] = parent.now.pop(name)
        elif call in ("write", "pwrite64"):
            start = numbers[-1] if call == "pwrite64" else len(file.now)
            file.now = file.now[:start].ljust(start, b"\0") + words[1][:result] + file.now[start + result:]
        elif call == "ftruncate":
            file.now = file.now[:numbers[-1]].ljust(numbers[-1], b"\0")
        elif call == "fallocate":
            file.now = file.now.ljust(0 if "KEEP_SIZE" in arguments else sum(numbers[-2:]), b"\0")
        else:
            raise AssertionError(f"{call} of {name} is not modelled")

    def _place(self, path):
        """The directory that holds `path` and its name there; no directory if it is outside the root."""
        path = Path(path.decode())
        return self._entry(bytes(path.parent)), path.name

    def _entry(self, path):
        path = Path(path.decode())
        if not path.is_relative_to(self.root):
            return None
        entries = [self.disk]
        for part in path.relative_to(self.root).parts:
            entries = entries[:-1] if part == ".." else [*entries, entries[-1] and entries[-1].now.get(part)]
        return entries[-1]


def _load(path):
    if path.is_file():
        return File(path.read_bytes(), path.read_bytes())
    entries = {entry.name: _load(entry) for entry in path.iterdir()}
    return Directory(entries, dict(entries))
