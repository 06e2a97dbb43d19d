"""An outpost's process. It says a blank line or an error, and reads events until its input ends."""

import logging
import os
import sys
import threading
import time
from typing import NoReturn

from kvferry.config.plugins import users_class
from kvferry.observe.buffer import decode
from kvferry.observe.observer import Guarded, Observer
from kvferry.protocol.errors import UsageError, blaming_input

_NICENESS = 10
_POLL_S = 0.5


def main(server: str, name: str, *arguments: str) -> None:
    threading.Thread(target=_follow, args=(int(server),), daemon=True).start()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {name.replace('%', '%%')}: %(message)s"
    )
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # What the observer prints goes to the server's log.
        try:
            kind = users_class("--observer", name, Observer, "kvferry.observe")
            with blaming_input(f"Can't make --observer {name}."):
                observer = kind(*arguments)
        except UsageError as error:
            print(error, file=answer)
            return
        print(file=answer)
    os.nice(_NICENESS)
    guarded, events = Guarded(observer), sys.stdin.buffer
    while size := int.from_bytes(events.read(4)):
        if len(batch := events.read(size)) == size:
            guarded.take(decode(batch))
            sys.stdout.flush()
    observer.close()


def _follow(server: int) -> NoReturn:
    """An observer that hangs never gets to see its input end."""
    while os.getppid() == server:
        time.sleep(_POLL_S)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
