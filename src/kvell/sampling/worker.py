"""Processes for work that may crash or never end. They are forked from one another, so a new one takes a millisecond.

A worker holds one object, and answers calls of its methods. A fork starts with a copy of that object. Each message is a
length and then MessagePack; a length of zero comes with a socket, and asks for a fork that will answer on it.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from msgspec import msgpack

MEMORY_BYTES = 2 * 2**30  # for each worker, where the system enforces it
_STACK_BYTES = 64 * 2**20
_NICENESS, _LOWEST_PRIORITY = 5, 19  # steps come first, even when a worker is quick
_LENGTH = struct.Struct("I")


class CallError(Exception):
    """The method raised ValueError, with this message."""


class WorkerLostError(Exception):
    """The process has ended: it ran out of time or memory, or crashed."""


class Worker:
    """One call at a time. Only `wait_for_any` and `close` block."""

    def __init__(self, link: socket.socket, process: subprocess.Popen[bytes] | None = None) -> None:
        link.setblocking(False)
        self._link, self._process = link, process
        self._pid: int | None = None  # its first message
        self._unsent, self._received = memoryview(b""), bytearray()
        self._reply: list[Any] | None = None
        self._lost = False
        self.asked_at: float | None = None  # None: no call is open

    @classmethod
    def start(cls, module: str) -> Worker:
        """Runs a module that calls `serve`."""
        ours, theirs = socket.socketpair()
        # It imports what this process would, and nothing from the current folder. Ctrl-C is not meant for it.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            process = subprocess.Popen([sys.executable, "-Pm", module], stdin=theirs.fileno(), env=env, process_group=0)
        return cls(ours, process)

    def fork(self) -> Worker:
        """Needs an idle worker. The fork can be asked at once."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._link, [_LENGTH.pack(0)], [theirs.fileno()])
            except ConnectionError:
                ours.close()
                raise WorkerLostError from None
        return Worker(ours)

    def ask(self, seconds: float, method: str, *arguments: Any) -> None:
        """The worker dies if the call takes more than `seconds` of processor time, which load does not change."""
        assert self.asked_at is None
        self._unsent, self.asked_at = memoryview(_framed([seconds, method, arguments])), time.monotonic()
        self.poll()

    def poll(self) -> bool:
        """Moves bytes both ways. True once `answer` may be called."""
        try:
            while self._unsent:
                self._unsent = self._unsent[self._link.send(self._unsent) :]
            while self._reply is None and not self._lost:
                data = self._link.recv(1 << 18)
                self._lost = not data
                self._received += data
                self._take_messages()
        except BlockingIOError:
            return False
        except ConnectionError:
            self._lost = True
        return True

    def answer(self) -> Any:
        reply, self._reply, self.asked_at = self._reply, None, None
        if reply is None:
            raise WorkerLostError
        fault, value = reply
        if fault is not None:
            raise CallError(fault)
        return value

    def demote(self) -> None:
        """From now on it and its forks get only the processor time that nothing else wants."""
        if self._pid and self._busy:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._pid, _LOWEST_PRIORITY)

    def close(self) -> None:
        """An idle worker leaves by itself, after its forks."""
        if self._busy and self._pid:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        self._link.close()
        self.asked_at = None
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._process.kill()
            self._process.wait()

    @property
    def _busy(self) -> bool:
        """Then it is alive too, so its pid is not yet another's."""
        return self.asked_at is not None and not self.poll()

    def _take_messages(self) -> None:
        data, start = self._received, _LENGTH.size
        while len(data) >= start and len(data) >= (end := start + _LENGTH.unpack_from(data)[0]):
            message = msgpack.decode(data[start:end])
            del data[:end]
            if self._pid is None:
                self._pid = message
            else:
                self._reply = message


def wait_for_any(workers: Iterable[Worker], seconds: float) -> None:
    """Until one of them is worth polling."""
    watched = select.poll()
    for worker in workers:
        watched.register(worker._link, select.POLLOUT if worker._unsent else select.POLLIN)
    watched.poll(max(0.0, seconds * 1000))


def serve(served: object) -> NoReturn:
    """The worker's side."""
    link = socket.socket(fileno=sys.stdin.fileno())
    _confine()
    with suppress(ConnectionError):
        link.sendall(_framed(os.getpid()))
        while (head := socket.recv_fds(link, _LENGTH.size, 1))[0]:
            if not head[1]:
                link.sendall(_framed(_call(served, link.recv(_LENGTH.unpack(head[0])[0], socket.MSG_WAITALL))))
                continue
            other = socket.socket(fileno=head[1][0])
            with suppress(OSError):  # out of processes: the caller sees its socket close
                if not os.fork():
                    link, other = other, link
                    link.sendall(_framed(os.getpid()))
            other.close()
    link.close()
    with suppress(ChildProcessError):
        os.wait()  # for all forks: orphans would stay as zombies where Kvell is a container's first process
    os._exit(0)


def _call(served: object, message: bytes) -> tuple[str | None, Any]:
    seconds, method, arguments = msgpack.decode(message)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, in native code too
    try:
        return None, getattr(served, method)(*arguments)
    except ValueError as error:
        return str(error), None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _confine() -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash would print the user's text
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: MEMORY_BYTES, resource.RLIMIT_STACK: _STACK_BYTES}
    for kind, size in limits.items():
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (size, resource.getrlimit(kind)[1]))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Linux then takes workers before the server


def _framed(message: object) -> bytes:
    data = msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data
