"""A reply as Responses and Messages tell it: a row of blocks, which a stream opens, fills and closes in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cgen.core.reply import Reply
from cgen.server.encoding import stream_event
from cgen_grammars import Event, ToolCall

Json = dict[str, Any]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one call, whose text is its arguments."""

    index: int
    kind: str  # of its events
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._has_begun = False

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        runs = [("reasoning", reply.reasoning), ("text", reply.content)]
        for kind, text in runs:
            if text:
                self.blocks.append(Block(len(self.blocks), kind, None, [text]))
        for call in reply.tool_calls:
            self.blocks.append(Block(len(self.blocks), "call_end", call, [call.function.arguments]))
        if self.blocks and not self.blocks[-1].call:
            self.blocks[-1].is_cut = reply.finish_reason == "length"
        return self.finished(reply)

    def chunk(self, index: int, item: Event | Reply | None) -> bytes:
        return self.encode(self._events(item))

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(stream_event(event, event["type"]) for event in events)

    def _events(self, item: Event | Reply | None) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()
        if item is None:
            yield self.delta(self._open, "") if self._open else self.idle()
            return
        if self._open and self._open.kind != item.kind:
            self._open.is_cut = isinstance(item, Reply) and item.finish_reason == "length"
            yield from self.close(self._open)
            self._open = None
        if isinstance(item, Reply):
            yield from self.end(item)
            return
        if not (block := self._open):
            self.blocks.append(block := Block(len(self.blocks), item.kind, item.tool_call))
            yield from self.open(block)
        block.pieces.append(block.call.function.arguments if block.call else item.text)
        yield self.delta(block, block.pieces[-1])
        if block.call:
            yield from self.close(block)
        else:
            self._open = block

    @abstractmethod
    def finished(self, reply: Reply) -> Json:
        """The whole response, of `self.blocks`."""

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def idle(self) -> Json:
        """A sign of life while no block is open."""

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, reply: Reply) -> Iterator[Json]: ...
