"""Read a conversation's stored messages as turns of plain text and files, which any model takes under any tools."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from callgate.files import MAX_FILE_BYTES
from callgate.gate.history import DATA, NOTE, codec_of, items_of
from callgate.gate.outputs import files_of, output_of
from callgate.gate.states import Status
from callgate.jsontext import dumps
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import CallRow, ConversationRow, MessageRow
from callgate.models import attachments
from callgate.models.payload import as_label, as_objects
from callgate.models.wire import Api, Codec, Item, ModelError
from callgate.tools.results import truncate

LEAST_SHARE = 200
_NO_FILE = f"{NOTE} A file was here, and it can't be shown to you. If you need what is in it, tell the user so."
_REFUSED = f"{NOTE} A message was here. The provider refused it, so it is left out."
_REFUSED_RESULT = "a result that the provider refused, so it is left out"


class Turn(NamedTuple):
    message: MessageRow
    text: str
    calls: Sequence[CallRow] = ()
    parts: Sequence[Item] = ()
    """A user's or a note's content, where that is a list; or the files of the calls."""
    is_request: bool = False
    """What the present run was asked to do. It always stays whole."""
    is_unanswered: bool = False
    """Whether it is the end of an earlier run, to which the model gave no reply, or only a refused one."""
    is_withheld: bool = False

    def as_text(self, room: int | None) -> str:
        """Write the turn in about `room` characters. Each call gets a share, so one long result hides no other."""
        if not self.calls:
            return self.text if room is None or self.is_request else truncate(self.text, room)
        share = room and max(room // len(self.calls), LEAST_SHARE)
        return "\n".join([self.text, *(_line(call, share, is_withheld=self.is_withheld) for call in self.calls)])

    def items(self, codec: Codec, room: int | None) -> list[Item]:
        if self.message.role == "assistant":
            return codec.assistant(self.as_text(room))
        if not self.parts:
            return codec.user(self.as_text(room))
        parts = [self._in_format(part, codec.api) for part in self.parts]
        if not self.calls and (room is None or self.is_request or len(dumps(parts)) <= room):
            return codec.user(parts)
        kept = parts if self.calls else [_kept_if_small(part, codec.api) for part in parts if _is_file(part)]
        return codec.user([attachments.text_part(codec.api, self.as_text(room)), *kept])

    def _in_format(self, part: Item, api: Api) -> Item:
        if written := attachments.in_format(part, api):
            return written
        if self.is_request:
            raise ModelError(
                f"The message has a file ({as_label(part.get('type'))}) that the {api} format can't carry. "
                "Send an image or a PDF as a callgate.File, which every format can."
            )
        return attachments.text_part(api, _NO_FILE)


def read_turns(tx: Transaction, conversation: ConversationRow, run_id: str, start: int) -> list[Turn]:
    """Read the run's request, and the original messages from the position `start`, which no summary covers yet."""
    messages = queries.original_messages(tx, conversation, start, run_id)
    own = {message.position: message.role for message in messages if message.run_id == run_id}
    # The request is the user's message, and the note that went with it.
    request = {position for position, role in own.items() if role == "user"}
    request |= {position + 1 for position in request if own.get(position + 1) == "note"}
    calls: defaultdict[tuple[str, int | None], list[CallRow]] = defaultdict(list)
    for each_run in {message.run_id for message in messages if message.role == "tool"}:
        for call in queries.calls_of(tx, each_run):
            calls[each_run, call.step].append(call)
    last_answer = next((message.position for message in reversed(messages) if _is_answer(tx, message)), -1)
    turns = []
    for message in messages:
        is_covered = message.position < start and message.position not in request
        if is_covered or message.items is None or message.role in ("prefix", "offer"):
            continue
        is_unanswered = message.position > last_answer and message.run_id != run_id
        items = items_of(message)
        if message.role == "tool":
            text, made = f"{NOTE} Tool calls that the assistant made here. {DATA}", calls[message.run_id, message.step]
            files = [reference for call in made for reference in files_of(call)]
            turns.append(Turn(message, text, made, files, is_unanswered=is_unanswered))
        elif (text := codec_of(message).text(items)).strip() or message.role == "user":
            parts = as_objects(items[0].get("content")) if message.role != "assistant" else []
            turns.append(Turn(message, text, (), parts, message.position in request, is_unanswered))
    return turns


def withholding(turns: Sequence[Turn], positions: Collection[int]) -> list[Turn]:
    """Put a note in the place of the turns at these positions. The model still hears which calls were made."""

    def withheld(turn: Turn) -> Turn:
        return turn._replace(text=turn.text if turn.calls else _REFUSED, parts=(), is_withheld=True)

    return [withheld(turn) if turn.message.position in positions and not turn.is_request else turn for turn in turns]


def with_latest_files(turns: Sequence[Turn], count: int) -> list[Turn]:
    """Keep the request's files, and as many as `count` of the latest others. Put a note in the place of the rest."""
    size = 0

    def kept(part: Item) -> Item:
        nonlocal count, size
        if not _is_file(part):
            return part
        count, size = count - 1, size + (part["bytes"] if attachments.is_reference(part) else 0)
        return part if count >= 0 and size <= MAX_FILE_BYTES else {"type": "text", "text": _NO_FILE}

    return [
        turn if turn.is_request else turn._replace(parts=[kept(part) for part in reversed(turn.parts)][::-1])
        for turn in reversed(turns)
    ][::-1]


def _is_answer(tx: Transaction, message: MessageRow) -> bool:
    """Tell whether this is a reply, but not a refused or cut-off one that ended its run, which then has a reason."""
    if message.role != "assistant":
        return False
    run = queries.run(tx, message.run_id)
    has_ended_run = run.status in (Status.DONE, Status.FAILED) and message.step == run.steps and not message.calls
    return not (has_ended_run and run.reason)


def _is_file(part: Item) -> bool:
    return not attachments.is_text(part)


def _kept_if_small(part: Item, api: Api) -> Item:
    return part if attachments.is_reference(part) else attachments.text_part(api, _NO_FILE)


def _line(call: CallRow, room: int | None, *, is_withheld: bool) -> str:
    arguments, output = call.masked or call.arguments or "", output_of(call)
    if room:
        arguments = truncate(arguments, max(room - len(output), room // 3))
        output = truncate(output, room - len(arguments))
    if is_withheld:
        return f"{call.tool}({arguments}) ended as {call.state}, with {_REFUSED_RESULT}"
    return f"{call.tool}({arguments}) gave {dumps(output)}"
