"""One side of the handshake, on Dynamo's own classes. Arguments: client or coordinator, a namespace."""

import asyncio
import json
import sys

from dynamo._core import DistributedRuntime, VirtualConnectorClient, VirtualConnectorCoordinator


def say(*values):
    print(json.dumps(values), flush=True)


async def client(runtime, namespace):
    connector, last = VirtualConnectorClient(runtime, namespace), -1
    while True:
        decision = await connector.get()
        if decision.decision_id > last:
            await connector.complete(decision)
            say(last := decision.decision_id, decision.num_prefill_workers, decision.num_decode_workers)
        await asyncio.sleep(0.05)


async def coordinator(runtime, namespace):
    connector = VirtualConnectorCoordinator(runtime, namespace, 1, 1800, 1800)
    await connector.async_init()
    for prefill, decode in [(2, 3), (None, 1)]:
        await connector.update_scaling_decision(prefill, decode)
        await connector.wait_for_scaling_completion()
        state = connector.read_state()
        say("completed", state.num_prefill_workers, state.num_decode_workers)
    await asyncio.to_thread(sys.stdin.read)  # its keys vanish when it stops


async def main(side, namespace):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "etcd", "tcp", event_plane="zmq")
    await {"client": client, "coordinator": coordinator}[side](runtime, namespace)


asyncio.run(main(*sys.argv[1:]))
