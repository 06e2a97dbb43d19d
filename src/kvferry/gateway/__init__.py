"""The gateway: it serves HTTP, turns requests into tokens, and turns tokens into replies.

A request passes through these, in order:

- `http/` accepts the connection and reads the body, within limits.
- `api/` has an adapter for each protocol, which parses the body into a `GenerationRequest`.
- `models/` finds the model that it names, and chooses one of that model's versions.
- `input_processor` tokenizes it. For a chat, `chat/` first renders the template and the grammar.
- `generation` opens each choice on `request_host`, and `state/` follows it across instances.
- `output_processor` reads the new tokens. `detokenizer` turns them into text, and `parsers/` splits
  the text into reasoning, content and tool calls.
- The adapter encodes those events, and `api/reply_writer` sends them.
"""
