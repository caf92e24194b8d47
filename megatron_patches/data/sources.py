"""List and open the inputs: files, folders, globs, pipes and fsspec URLs."""

import glob
import io
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from megatron_patches.errors import UserError

STANDARD_INPUT = "-"
#: What fsspec says of a file without telling its versions apart.
_UNVERSIONED = {"name", "size", "type", "url", "mimetype", "partial"}


@dataclass(frozen=True)
class Source:
    #: For messages and for the disk: a URL has lost its password and its query here.
    name: str
    path: str
    size: int = 0
    #: Changes whenever the content does. None if only reading the content can tell.
    stamp: str | None = None
    #: Whether the user named this very file, and not a folder or a glob.
    is_named: bool = True
    is_pipe: bool = False
    #: The fsspec file system, or None for a local file.
    fs: Any = None
    #: One of `formats.FORMATS`, or None until the content has been looked at.
    format: str | None = None

    @property
    def file_name(self) -> str:
        return self.name.partition("::")[0].rpartition("/")[2].lower()

    @contextmanager
    def open(self, block_bytes: int = 1 << 22) -> Iterator[IO[bytes]]:
        """Open it to read once from the start. A remote file is fetched `block_bytes` at a time."""
        if self.fs is None:
            with io.FileIO(os.dup(0) if self.path == STANDARD_INPUT else self.path) as file:
                yield file
            return
        if self.path.startswith(("http://", "https://")):
            block_bytes = 0  # one request, which a server without ranges can answer too
        with _remote_errors(self.name), self.fs.open(self.path, "rb", block_size=block_bytes) as file:
            yield file

    @contextmanager
    def open_seekable(self, block_bytes: int) -> Iterator[IO[bytes] | None]:
        """Open it to read at any position; None for a pipe, or a server that only sends whole files."""
        if self.is_pipe or self.fs is None:
            with ExitStack() as stack:
                yield None if self.is_pipe else stack.enter_context(Path(self.path).open("rb"))
            return
        with _remote_errors(self.name), self.fs.open(self.path, "rb", block_size=block_bytes) as file:
            try:
                file.seek(max(self.size - 1, 0))
                seeks = self.size > 0 and len(file.read(1)) == 1
                file.seek(0)
            except ValueError:
                seeks = False
            yield file if seeks else None


@contextmanager
def temporary_copy(stream: IO[bytes], folder: Path | None = None) -> Iterator[IO[bytes]]:
    """A nameless file, so that not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile(dir=folder) as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def without_secrets(text: str) -> str:
    """Drops the user, password and query of every URL in the text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"((?:https?://[^\s?]*)|(?:://[^\s?]*(?=\?\S*=)))\?[^\s'\"]*", r"\1", text)


def list_sources(
    inputs: Iterable[str | Path], exclude: Sequence[str] = (), logs: Path | None = None
) -> list[list[Source]]:
    """The files of each input, in name order, without hidden ones and the job's own folder of `logs`."""
    seen: dict[Any, str] = {}
    groups, unused = [], set(exclude)
    left_out: list[str] = []

    def is_left_out(item: str, name: str) -> bool:
        patterns = {pattern for pattern in exclude if _matches(name, pattern, item)}
        is_ours = logs and name.endswith(logs.name) and os.path.realpath(name) == os.path.realpath(logs)
        if patterns or is_ours:
            unused.difference_update(patterns)
            left_out.append(name)
        return bool(patterns or is_ours)

    for item in map(str, inputs):
        left_out.clear()
        files = _remote if "://" in item and not os.path.lexists(item) else _local
        groups.append(list(files(item, seen, partial(is_left_out, item))))
        if not groups[-1] and not left_out:
            raise UserError(f"{without_secrets(item)} holds no files.")
    if unused:
        raise UserError(f"--exclude {min(unused)} matches no file.")
    return groups


def _matches(name: str, pattern: str, item: str) -> bool:
    """The file, or a folder that it is in, but none above the input."""
    path, above = PurePosixPath(name.partition("::")[0]), PurePosixPath(item).parents
    return any(part.match(pattern) for part in (path, *path.parents) if part not in above)


def _claim(seen: dict[Any, str], identity: Any, name: str) -> None:
    if identity in seen:
        raise UserError(f"{name} would be read twice: it is also given as {seen[identity]}.")
    seen[identity] = name


def _local(item: str, seen: dict[Any, str], is_left_out: Callable[[str], bool]) -> Iterator[Source]:
    def under(path: Path, is_named: bool) -> Iterator[Source]:
        name = os.fsencode(path).decode(errors="backslashreplace")
        if is_left_out(name):  # before anything about it can be refused
            return
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        status = path.stat()
        _claim(seen, path.resolve(), name)
        if stat.S_ISDIR(status.st_mode):
            for child in sorted(path.iterdir()):
                yield from () if child.name.startswith(".") else under(child, False)
        elif stat.S_ISREG(status.st_mode):
            yield Source(name, str(path), status.st_size, local_stamp(path), is_named)
        elif is_named:
            yield Source(name, str(path), is_pipe=True)
        else:
            raise UserError(f"{path} is not a regular file. To read a pipe, name it as an input.")

    path = Path(item).expanduser()
    if item == STANDARD_INPUT:
        _claim(seen, item, "standard input")
        yield Source("standard input", item, is_pipe=True)
    elif path.exists() or not glob.has_magic(item):
        yield from under(path, True)
    elif matches := set(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        for match in sorted(match for match in matches if matches.isdisjoint(match.parents)):
            yield from under(match, False)
    else:
        raise UserError(f"No file matches {item}.")


def local_stamp(path: Path) -> str:
    """Identify a file's version, with its change time, which `cp -p` and `touch` cannot set back."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path.resolve()}"


def _remote(url: str, seen: dict[Any, str], is_left_out: Callable[[str], bool]) -> Iterator[Source]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    name = without_secrets(url)
    with _remote_errors(name):
        fs, root = fsspec.url_to_fs(url, **_http_options(url))
        if isinstance(fs, LocalFileSystem):
            yield from _local(root, seen, is_left_out)
            return
        files = _remote_files(fs, root)
        archive = "".join(name.partition("::")[1:])
        for path in sorted(files, key=lambda path: path.split("/")):
            info, own = files[path], without_secrets(fs.unstrip_protocol(path)) + archive
            if is_left_out(own):
                continue
            _claim(seen, (id(fs), path), own)
            # An archive can be rebuilt with other content and the same times.
            stamp = repr(sorted(info.items())) if info.keys() - _UNVERSIONED and not archive else None
            yield Source(own, path, info.get("size") or 0, stamp, path == root, fs=fs)


def _remote_files(fs: Any, root: str) -> dict[str, dict[str, Any]]:
    """What fsspec knows of each file that a path, a folder or a glob stands for."""
    is_http = root.startswith(("http://", "https://"))
    magic = re.search(r"[^/]*[*?\[]", root.partition("?")[0] if is_http else root)
    found: dict[str, dict[str, Any]] = {}
    for start, info in (fs.glob(root, detail=True) if magic else {root: fs.info(root)}).items():
        is_index = info.get("mimetype") == "text/html" and not start.endswith((".html", ".htm"))
        found |= fs.find(start, detail=True) if info["type"] == "directory" or is_index else {start: info}
    given = magic.start() if magic else len(root)
    return {
        path: info if info.get("size") is not None else fs.info(path)
        for path, info in found.items()
        if not re.search(r"(^|/)\.|\?", path[given:])  # hidden files, and an index's links to itself
    }


def _http_options(url: str) -> dict[str, Any]:
    """Options that lift aiohttp's limit of five minutes on a download."""
    if not (scheme := re.search(r"(?:^|::)(https?)://", url)):
        return {}
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=60, sock_read=300)
    return {scheme[1]: {"client_kwargs": {"timeout": timeout}}}


@contextmanager
def _remote_errors(name: str) -> Iterator[None]:
    """Each file system has exceptions of its own, and they quote the URL with its credentials."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        reason = without_secrets(f"{type(cause).__name__}: {cause}")
        raise UserError(f"Cannot read {name} ({reason}).") from None
