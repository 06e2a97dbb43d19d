"""An observer's process. It sends the server an error or an empty frame, and then reads events."""

import logging
import os
import sys

from kvferry.config.plugins import users_class
from kvferry.observe.buffer import decode
from kvferry.observe.observer import Guarded, Observer
from kvferry.processes import follow_parent
from kvferry.protocol.errors import UsageError, blaming_input
from kvferry.rpc.framing import frame, receive_frames

_NICENESS = 10


def main(name: str, *arguments: str) -> None:
    server = follow_parent()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {name.replace('%', '%%')}: %(message)s"
    )
    os.dup2(2, 1)  # What the observer prints goes to the server's log.
    try:
        kind = users_class("--observer", name, Observer, "kvferry.observe")
        with blaming_input(f"Can't make --observer {name}."):
            observer = kind(*arguments)
    except UsageError as error:
        server.sendall(frame(str(error).encode(errors="replace")))
        return
    server.sendall(frame(b""))
    os.nice(_NICENESS)
    guarded = Guarded(observer)
    for batch in receive_frames(server):
        guarded.take(decode(batch))
        sys.stdout.flush()
    observer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
