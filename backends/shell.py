"""Runs batches of commands in a scratch folder: here, over ssh or over adb.

One POSIX shell lasts for many batches. A batch goes there as one archive and its results come back
as another, so it costs one round trip however many commands it has.
"""

import contextlib
import io
import os
import re
import select
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from texeltwin.reference.errors import Error, LinkError, require

_READY, _PING = "texeltwin is ready", "ping"
# The remote shell's loop. When its input ends, as it does if the link drops, it stops its commands
# and removes its folder.
_SERVER = (
    'base=${TMPDIR:-/data/local/tmp}; [ -d "$base" ] || base=/tmp; '
    'd=$(mktemp -d "$base/texeltwin.XXXXXX") || exit; '
    """trap 'trap "" TERM; kill 0; rm -rf "$d"; kill -s KILL 0' EXIT; """
    f"trap exit HUP INT PIPE TERM; ulimit -c 0; echo; echo {_READY}; "
    f'while read -r size; do if [ "$size" = {_PING} ]; then echo {_PING}; continue; fi; '
    'head -c "$size" >"$d/in.tar" && tar -xf "$d/in.tar" -C "$d" || exit; '
    '{ sh "$d/batch" "$d" || kill $$; } </dev/null & done'
)
# The options of ssh that take a value.
_SSH_VALUES = "BbcDEeFIiJLlmOoPpQRSWw"
# Ours come after the user's, since ssh keeps the first value that it is given.
_SSH_OPTIONS = ("-T", "-oBatchMode=yes", "-oServerAliveInterval=15")
_ANSWER_SECONDS = 60.0


class Job(NamedTuple):
    # Shell code. Its files are in the folder "$files", and what it writes must start with "$out-".
    script: str
    # Its input files, each named by a hash of its contents, so that none is sent twice in a row.
    files: Mapping[str, bytes] = {}


class Outcome(NamedTuple):
    # The exit status as a shell gives it, or None if the job hung.
    status: int | None
    # Its standard output and error.
    log: str = ""
    # The files that it wrote, by the part of each name after "$out-".
    files: Mapping[str, bytes] = {}


def _quoted(word: str) -> str:
    """The word as text for a shell. Only a leading `~/` keeps its meaning."""
    return f'"$HOME"/{shlex.quote(word[2:])}' if word.startswith("~/") else shlex.quote(word)


def _ssh_host(words: Sequence[str]) -> int:
    """The position of the host among the words of an ssh command."""
    at = 1
    while at < len(words) and words[at].startswith("-"):
        takes_next = re.fullmatch(f"-[^{_SSH_VALUES}]*[{_SSH_VALUES}]", words[at])
        at += 2 if takes_next else 1
    return at


def parse_command(text: str) -> tuple[list[str], str]:
    """From `[ssh ... HOST | adb ... shell] COMMAND`: how to start our shell, and the command."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise Error(f"cannot read the runner {text!r}: {error}") from None
    if os.access(text, os.X_OK) and os.path.isfile(text):  # A path with spaces in it.
        words = [text]
    program, server = os.path.basename(words[0]) if words else "", shlex.join(["sh", "-c", _SERVER])
    if program == "ssh":
        at = _ssh_host(words)
        options = [x for x in words[:at] if x != "--"]
        start, command = (
            [*options, *_SSH_OPTIONS, "--", *words[at : at + 1], server],
            words[at + 1 :],
        )
    elif program == "adb":
        require("shell" in words, f"the runner {text!r} needs the form adb [OPTIONS] shell COMMAND")
        at = words.index("shell")
        start, command = [*words[: at + 1], "-T", server], words[at + 1 :]
    else:
        start, command = ["sh", "-c", _SERVER], words
    require(command, f"the runner {text!r} names no command to run")
    if len(command) == 1 and start[0] != "sh" and re.match(r"\w+=|\S+ -", command[0]):
        command = shlex.split(command[0])  # The whole remote command was in quotes.
    if re.match(r"\w+=", command[0]):
        command = ["env", *command]
    return [os.path.expanduser(start[0]), *start[1:]], " ".join(map(_quoted, command))


def _archive(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))
    return data.getvalue()


def _unpacked(data: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        files = ((x.name, tar.extractfile(x)) for x in tar if x.isfile())
        return {os.path.basename(name): file.read() for name, file in files if file}


class Shell:
    def __init__(self, start: Sequence[str]) -> None:
        self._start = start
        self._process: subprocess.Popen[bytes] | None = None

    def _connect(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the link.
        self._received, self._sent = bytearray(), set[str]()
        try:
            # In a session of its own, the shell can still clean up after we are killed.
            self._process = subprocess.Popen(
                self._start,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
            )
        except OSError as error:
            raise LinkError(f"cannot start {self._start[0]}: {error}") from None
        while self._answer() != _READY:  # A login script may print first.
            pass

    def _fail(self, why: str) -> NoReturn:
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().splitlines()[-3:]
        self.close()
        raise LinkError("\n  ".join([f"the link to the runner {why}", *said]))

    def _send(self, data: bytes) -> None:
        assert self._process and self._process.stdin  # noqa: PT018
        try:
            self._process.stdin.write(data)
            self._process.stdin.flush()
        except OSError:
            self._fail("has closed")

    def _receive(self, seconds: float | None) -> bool:
        """Wait for more bytes. Gives False if none come in time."""
        assert self._process and self._process.stdout  # noqa: PT018
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            return False
        if not (data := os.read(self._process.stdout.fileno(), 1 << 20)):
            self._fail("has closed")
        self._received += data
        return True

    def _take(self, size: int) -> bytes:
        while len(self._received) < size:
            if not self._receive(_ANSWER_SECONDS):
                self._fail("has stalled")
        data, self._received = self._received[:size], self._received[size:]
        return bytes(data)

    def _line(self, seconds: float | None) -> str | None:
        while b"\n" not in self._received:
            if not self._receive(seconds):
                return None
        return self._take(self._received.index(b"\n") + 1).decode(errors="replace").strip()

    def _answer(self) -> str:
        line = self._line(_ANSWER_SECONDS)
        return self._fail("has stalled") if line is None else line

    def _send_batch(self, jobs: Sequence[Job]) -> None:
        files = {name: data for job in jobs for name, data in job.files.items()}
        lines = ['files=$1/files; rm -rf "$1/out" "$1/in.tar"; mkdir "$1/out" || exit']
        lines += (
            [f'(cd "$files" && rm {" ".join(stale)})']
            if (stale := self._sent - files.keys())
            else []
        )
        lines.append("echo")
        for i, job in enumerate(jobs):
            lines.append(f'out=$1/out/{i}; {{ {job.script}; }} >"$out-log" 2>&1; echo $?')
        lines.append('tar -cf "$1/out.tar" -C "$1" out && wc -c <"$1/out.tar" && cat "$1/out.tar"')
        new = {f"files/{name}": data for name, data in files.items() if name not in self._sent}
        data, self._sent = _archive(new | {"batch": "\n".join(lines).encode()}), set(files)
        self._send(b"%d\n%b" % (len(data), data))
        self._line(None)  # It has all arrived. Over a slow link, that can take any time.

    def _run(self, jobs: Sequence[Job], seconds: float) -> dict[int, Outcome]:
        """Every job's outcome. After a hang, only that job's, and after a stalled link, none."""
        self._send_batch(jobs)
        statuses = []
        for i in range(len(jobs)):
            if (line := self._line(seconds)) is None:
                # The link keeps order, so the job is still running if the ping's answer is next.
                self._send(f"{_PING}\n".encode())
                has_hung = self._answer() == _PING
                self.close()
                return {i: Outcome(None)} if has_hung else {}
            statuses.append(int(line))
        by_job: list[dict[str, bytes]] = [{} for _ in jobs]
        for name, data in _unpacked(self._take(int(self._answer()))).items():
            number, _, rest = name.partition("-")
            by_job[int(number)][rest] = data
        return {
            i: Outcome(status, files.pop("log").decode(errors="replace"), files)
            for i, (status, files) in enumerate(zip(statuses, by_job))
        }

    def run(self, jobs: Sequence[Job], seconds: float) -> dict[int, Outcome]:
        """Outcomes by the job's position. If one takes over `seconds`, only that one is given."""
        for _ in range(3):
            if not self._process:
                self._connect()
            try:
                if outcomes := self._run(jobs, seconds):
                    return outcomes
            except (ValueError, LookupError, tarfile.TarError) as error:
                self._fail(f"gave a damaged answer ({error})")
        raise LinkError("the link to the runner keeps stalling")

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=5)
            process.kill()
            process.wait()
            self._errors.close()
