"""Small files of agent sessions."""

import json


def turn(prompt_tokens, output_tokens=5, **fields):
    """Its prompt extends that of any shorter turn."""
    ids = list(range(prompt_tokens // 64))
    return {"in": prompt_tokens, "out": output_tokens, "hash_ids": ids, **fields}


def write_session(path, *requests):
    path.write_text(json.dumps({"block_size": 64, "requests": requests}))
