import argparse
import asyncio
import dataclasses
import os
import sys
from contextlib import suppress

import tests.sim
from tests.sim.dialects import DIALECTS
from tests.sim.http import Connection
from tests.sim.options import Options


async def serve(options, tethered):
    loop = asyncio.get_running_loop()
    engine = DIALECTS[options.dialect](options)
    await engine.started()
    server = await loop.create_server(
        lambda: Connection(engine.handle), options.host, options.port, backlog=4096
    )
    options.port = server.sockets[0].getsockname()[1]
    if tethered:
        loop.add_reader(sys.stdin, os._exit, 0)
    ports = [f"http://{options.host}:{options.port}", f"grpc://{options.host}:{options.grpc_port}"]
    print(*ports[: 2 if options.grpc_port else 1], flush=True)
    await server.serve_forever()


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.sim", description=tests.sim.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for option in dataclasses.fields(Options):
        choices = list(DIALECTS) if option.name == "dialect" else None
        flag = "--" + option.name.replace("_", "-")
        parser.add_argument(flag, type=option.type, default=option.default, choices=choices)
    parser.add_argument("--tethered", action="store_true", help="exit when standard input closes")
    given = vars(parser.parse_args())
    tethered = given.pop("tethered")
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(Options(**given), tethered))


if __name__ == "__main__":
    main()
