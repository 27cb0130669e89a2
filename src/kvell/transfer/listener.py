"""Accepts connections, and gives each a thread for the length of its handshake."""

import logging
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from kvell.transfer import wire
from kvell.transfer.status import Status, TransferError
from kvell.transfer.types import IpInfo
from kvell.transfer.wire import Channel

MAX_HANDSHAKES = 128

log = logging.getLogger("kvell.transfer")


class Listener:
    def __init__(self, address: IpInfo, greet: Callable[[Channel, float], None]) -> None:
        family = wire.family(address)
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # which matters to :: alone
        try:
            self._bell, self._ringer = socket.socketpair()  # closing a listening socket does not wake its thread
            self._socket = socket.create_server(
                (address.ip, address.port), family=family, backlog=1024, dualstack_ipv6=both
            )
        except OSError as error:
            raise TransferError(Status.FAILED, f"cannot listen: {error.strerror}; change llm.ListenIpInfo") from None
        self._socket.setblocking(False)
        self.address = IpInfo(address.ip, self._socket.getsockname()[1])
        self._greet = greet
        self._lock = threading.Lock()
        self._greeting: dict[Channel, None] = {}  # oldest first
        self._threads: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._accept, name="kvell-transfer-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ringer.send(b"\0")
        self._thread.join()
        for each in (self._socket, self._bell, self._ringer):
            each.close()
        with self._lock:
            for channel in self._greeting:
                channel.cut()
        for thread in self._threads:
            thread.join()

    def _accept(self) -> None:
        either, bell = select.poll(), select.poll()
        either.register(self._socket, select.POLLIN)
        for poller in (either, bell):
            poller.register(self._bell, select.POLLIN)
        while either.poll() and not bell.poll(0):
            try:
                self._start(Channel(self._socket.accept()[0]))
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, which may pass
                log.info("cannot accept a connection: %s", error)
                bell.poll(100)

    def _start(self, channel: Channel) -> None:
        with self._lock:
            # The oldest makes room, so that silent connections cannot lock honest peers out.
            if len(self._greeting) >= MAX_HANDSHAKES:
                oldest = next(iter(self._greeting))
                del self._greeting[oldest]
                oldest.cut()
            thread = threading.Thread(target=self._run, args=[channel], name="kvell-transfer-handshake", daemon=True)
            thread.start()
            self._greeting[channel] = None
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _run(self, channel: Channel) -> None:
        deadline = wire.after(wire.PATIENCE)
        try:
            self._greet(channel, deadline)
        except (OSError, TransferError, RuntimeError) as error:
            log.info("refused a connection: %s", error)
            reason = error if isinstance(error, TransferError) else TransferError(Status.LINK_FAILED, str(error))
            with suppress(OSError):
                channel.refuse(reason, deadline)
            channel.close()
        finally:
            with self._lock:
                self._greeting.pop(channel, None)
