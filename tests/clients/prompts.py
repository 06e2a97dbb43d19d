"""What the clients ask, and what plain HTTP gets for the same."""

from typing import Literal

from pydantic import BaseModel

KEY = "ticket"
SEQUENCES = 3
POOL_TOKENS, MAX_MODEL_LEN = 16384, 20000
TOO_LONG = {"for the model": "a " * MAX_MODEL_LEN, "for an instance": "a " * POOL_TOKENS}
ENDLESS = {"prompt": "a", "max_tokens": 5000, "ignore_eos": True}
GREEDY = {"temperature": 0, "max_tokens": 6}
COPY_JSON = 'Repeat this JSON: {"port": "Dover"}'


class Trip(BaseModel):
    """Book a trip."""

    port: Literal["Dover", "Calais"]


def user(text):
    return {"role": "user", "content": text}


def plain_chat(server, messages, **fields):
    """The text and the usage. Any difference in the prompt changes the text of `sim`."""
    body = GREEDY | {"messages": messages} | fields
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]


def plain_texts(server, prompt, **fields):
    reply = server.complete(prompt=prompt, **GREEDY | fields)
    return [choice["text"] for choice in reply["choices"]]


def cancel_all(server):
    for request in server.get("requests")["requests"]:
        server.post(f"requests/{request['id']}/cancel").raise_for_status()
    server.wait_until_idle(instances=1)
