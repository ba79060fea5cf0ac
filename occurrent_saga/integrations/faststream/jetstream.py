"""JetStream's limits, and the requests that the NATS client does not make as a feed needs them.

The client's `fetch` takes any message with a `Status` header for an answer of the server's, and
reports most of the server's refusals as "no messages".
"""

import asyncio
import json
from collections.abc import Mapping
from time import monotonic
from typing import Any

from faststream.nats import NatsBroker
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import DEFAULT_PREFIX
from nats.js.errors import APIError

from ...model.errors import SagaError
from .feeding import BROKER_TIMEOUT, POLL_INTERVAL

MAX_HEADER_BYTES = 65_535
"""The bytes of headers that a stream stores with one message."""
LONGEST_SUBJECT = 3_900
"""In bytes. It leaves room for the rest of a protocol line, which may have 4,096 by default."""
RESERVED_BYTES = 1_024
"""Bytes kept free for the headers that the client and its middlewares add."""

_MAX_PULL_BYTES = 16 * 2**20
"""The most bytes in one pull. A server disconnects a client that has 64 MB waiting for it."""
_PULL_TIMEOUT = 1
"""Seconds after which a pull that the server has not ended counts as ended."""
_NOTHING_MORE = ("404", "408")
_OTHERS_ARE_WAITING = "Exceeded MaxWaiting"


def size_of(headers: Mapping[str, str]) -> int:
    return sum(len(f"{name}: {value}\r\n".encode()) for name, value in headers.items())


class JetStream:
    """The JetStream that a broker uses, which may be in another domain or account."""

    def __init__(self, broker: NatsBroker, client: Client) -> None:
        options = broker.config.js_options
        domain = options.get("domain")
        self.prefix = f"$JS.{domain}.API" if domain else options.get("prefix", DEFAULT_PREFIX)
        self.client = client
        self.context = client.jetstream(prefix=self.prefix, timeout=BROKER_TIMEOUT)

    async def streams_of(self, subject: str) -> list[str]:
        """The names of all the streams that hold some of the subject."""
        answer = await self._ask("STREAM.NAMES", json.dumps({"subject": subject}))
        return list(answer["streams"] or ())

    async def settings_of(self, stream: str, consumer: str) -> dict[str, Any]:
        """A consumer's configuration, with the settings that the client leaves out."""
        return dict((await self._ask(f"CONSUMER.INFO.{stream}.{consumer}"))["config"])

    async def _ask(self, subject: str, question: str = "") -> Any:
        reply = await self.client.request(
            f"{self.prefix}.{subject}", question.encode(), BROKER_TIMEOUT
        )
        answer = json.loads(reply.data)
        if "error" in answer:
            raise APIError.from_error(answer["error"])
        return answer


class Puller:
    """Pulls batches from one consumer, within that consumer's limits."""

    def __init__(
        self, jetstream: JetStream, inbox: Subscription, subject: str, request: Mapping[str, Any]
    ) -> None:
        self._client = jetstream.client
        self._inbox = inbox
        self._subject = subject
        self._request = request
        self._pulls = 0
        self._reconnects = self._client.stats["reconnects"]

    @classmethod
    async def open(cls, jetstream: JetStream, stream: str, consumer: str, batch: int) -> "Puller":
        settings = await jetstream.settings_of(stream, consumer)
        wait = int(POLL_INTERVAL * 1e9)
        request = {
            "batch": min(batch, settings.get("max_batch") or batch),
            "expires": min(wait, settings.get("max_expires") or wait),
            "no_wait": True,  # With `expires`, it waits for the first message only.
        }
        # Asking for fewer bytes than one message has would block the consumer at that message.
        max_bytes = max(_MAX_PULL_BYTES, 2 * jetstream.client.max_payload)
        if (settings.get("max_bytes") or max_bytes) >= max_bytes:
            request["max_bytes"] = max_bytes
        inbox = await jetstream.client.subscribe(
            f"{jetstream.client.new_inbox()}.*", pending_msgs_limit=0, pending_bytes_limit=0
        )
        subject = f"{jetstream.prefix}.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        return cls(jetstream, inbox, subject, request)

    async def close(self) -> None:
        await self._inbox.unsubscribe()

    async def pull(self) -> list[Msg]:
        # Each pull has its own reply subject, so that a late answer does not end the next one.
        self._pulls += 1
        reply = self._inbox.subject.replace("*", str(self._pulls))
        await self._client.publish(self._subject, json.dumps(self._request).encode(), reply)
        asked = monotonic()
        batch: list[Msg] = []
        while len(batch) < self._request["batch"]:
            try:
                message = await self._inbox.next_msg(_PULL_TIMEOUT)
            except TimeoutError:
                break
            if message.reply:  # Only what a stream delivers can be acknowledged.
                batch.append(message)
            elif message.subject == reply:
                if not batch:
                    _check_not_refused(message)
                break
        if not self._client.is_connected or self._client.stats["reconnects"] != self._reconnects:
            raise SagaError("The connection to NATS was lost, perhaps with messages on their way.")
        if not batch:  # The server may say so at once, and is not asked again in a tight loop.
            await asyncio.sleep(asked + POLL_INTERVAL - monotonic())
        return batch


def _check_not_refused(answer: Msg) -> None:
    headers = answer.headers or {}
    status = headers.get("Status")
    description = headers.get("Description", "")
    if status not in _NOTHING_MORE and description != _OTHERS_ARE_WAITING:
        raise SagaError(f"NATS refused to deliver: {status} {description}")
