"""OpenAI's Responses API, without state.

`request` converts a body, with `items` for its input and `tools` for its tools. `encoder` turns the
model's output into the types of `output` and `events`. `adapter` joins the two directions.
"""
