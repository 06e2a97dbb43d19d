"""Counting the tokens of a prompt, which may be longer than the context."""

from collections.abc import Sequence

from kvferry.gateway.api.adapter import TokenizerRoute
from kvferry.gateway.api.messages.adapter import MessagesAdapter
from kvferry.gateway.api.messages.body import CountTokensBody
from kvferry.gateway.api.messages.conversion import MessagesRequest, prompt_request
from kvferry.gateway.api.messages.reply import InputTokens
from kvferry.gateway.api.unsupported import parse_supported
from kvferry.gateway.generation_request import Json
from kvferry.gateway.input_processor import InputProcessor


class CountTokensRoute(TokenizerRoute[MessagesRequest]):
    route = "POST /v1/messages/count_tokens"
    summary = "Count the tokens of a prompt, as Anthropic's API does."
    body_type = CountTokensBody
    input_fields = MessagesAdapter.input_fields
    schema_fields = MessagesAdapter.schema_fields
    reply_type = InputTokens

    @classmethod
    def parse(cls, content: Json) -> MessagesRequest:
        return prompt_request(parse_supported(content, CountTokensBody))

    @staticmethod
    def answer(body: MessagesRequest, tokens: Sequence[int], inputs: InputProcessor) -> InputTokens:
        return InputTokens(len(tokens))
