"""Requests to a chat model, and the reading of its replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardwork.connectors.endpoints.calls import Call, Demand, Tokens
from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.connectors.text import storable
from shardwork.inference.endpoints.api import usage_in
from shardwork.inference.endpoints.images import ImageRequestEncoder
from shardwork.inference.endpoints.prompts import PromptTemplate
from shardwork.inference.endpoints.requests import Chunk, RowRequest
from shardwork.inference.endpoints.serialize import Blob, BodySerializer, json_bytes
from shardwork.inference.endpoints.structured import StructuredReply
from shardwork.inference.rows import Answer, BadAnswer, RowInput

# The reasons with which OpenAI, vLLM and Text Generation Inference say that a reply is whole.
_FINISHED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/webp")
# In bytes of text, roughly what the roles and an image add to a call's tokens.
_MESSAGE_SIZE = 16
_IMAGE_SIZE = 4000


class ChatSerializer(BodySerializer):
    """The writer of a chat body. A row's record is the text of each role."""

    def payload(self, record: dict[str, Any], blob: Blob | None) -> Call:
        messages = [{"role": role, "content": text} for role, text in record.items()]
        if blob:
            url = f"data:{blob.media_type};base64,{self._as_text(blob.data)}"
            image = {"type": "image_url", "image_url": {"url": url}}
            messages[-1]["content"] = [image, {"type": "text", "text": record["user"]}]
        body = json_bytes({**self.settings.params, "messages": messages})
        return Call(body, self.settings.content_type or "application/json")


@dataclass(frozen=True)
class ChatRequestEncoder(ImageRequestEncoder):
    """The encoder for `generate`. A row's image, if it has one, is sent as a detector's is."""

    templates: dict[str, PromptTemplate] = field(default_factory=dict)
    """By role."""
    structured: StructuredReply | None = None
    max_tokens: int | None = None

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[RowRequest, int]:
        texts = {role: template.render(row.record) for role, template in self.templates.items()}
        if not (texts["user"].strip() or media):
            raise RowError("invalid_record", "backend.prompt is empty for this record.")
        request, sort_key = super().encode(RowInput(texts), media, byte_budget)
        size = sum(len(text.encode(errors="replace")) + _MESSAGE_SIZE for text in texts.values())
        size += _IMAGE_SIZE if media else 0
        if self.structured:
            size += self.structured.size
        return replace(request, demand=Demand(size, self.max_tokens)), sort_key

    def inspect(self, row: RowInput, media: Media) -> RowRequest:
        request = super().inspect(row, media)
        is_taken = request.original and request.original.media_type in _IMAGE_TYPES
        return replace(request, input=row, original=request.original if is_taken else None)

    def tokens(self, reply: Any) -> Tokens | None:
        return usage_in(reply)

    def read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer | BadAnswer:
        try:
            choice = response["choices"][0]
            content, refusal = (choice["message"].get(key) for key in ("content", "refusal"))
            reason = choice.get("finish_reason")
        except (LookupError, TypeError, AttributeError):
            raise ValueError("The reply has no choices[0].message.") from None
        used = usage_in(response)
        text = _text_of(content)
        answer = {
            "text": _text_of(refusal) or text,
            "finish_reason": reason if reason is None else storable(str(reason)),
            "input_tokens": used and used.input,
            "output_tokens": used and used.output,
        }
        problem = self._unfinished(answer, is_refusal=bool(refusal))
        detail = ""
        if not problem:
            assert text is not None
            try:
                typed = self.structured.parse(text) if self.structured else {}
                return answer | typed | self.reader.extra_columns(response)
            except ValueError as error:
                problem, detail = "The reply does not fit backend.schema or .response", f": {error}"
        if not self.reader.quotes:
            answer["text"], detail = None, ""
        return BadAnswer(f"{problem}{detail.rstrip('.')}.", answer)

    def join(
        self, request: RowRequest, chunks: Sequence[Chunk], answers: Sequence[Answer]
    ) -> Answer:
        return answers[0]

    def _unfinished(self, answer: Answer, *, is_refusal: bool) -> str | None:
        reason = (answer["finish_reason"] or "").lower()
        is_at_limit = self.max_tokens and (answer["output_tokens"] or 0) >= self.max_tokens
        if reason == "length" or (is_at_limit and not reason):
            return "The reply was cut off, by backend.max_tokens or by the model's context length"
        if is_refusal or reason == "content_filter":
            return "The model, or its content filter, refused to answer"
        if reason and reason not in _FINISHED:
            return "The model did not finish its reply: see finish_reason"
        return "The reply has no text" if answer["text"] is None else None


def _text_of(content: Any) -> str | None:
    if isinstance(content, list):
        parts = (part.get("text") for part in content if isinstance(part, dict))
        texts = [text for text in parts if isinstance(text, str)]
        content = "".join(texts) if texts else None
    return storable(content) if isinstance(content, str) else None
