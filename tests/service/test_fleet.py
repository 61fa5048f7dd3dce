"""Two `callgate serve` processes on one PostgreSQL. The model is scripted."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import aiohttp
from service.rig import SECRET, Endpoint, callgate, in_process, new_key

from callgate import Gate
from callgate.testing import FakeProvider, call

RUNS = 500
APP = """
model = "chat:scripted"
policy = "policy.toml"

[[tool]]
name = "pay"
description = "Pay for an order."
url = "{url}"
timeout = 120
parameters = {{ type = "object", properties.order.type = "integer" }}
"""


def reply(asked):
    return asked.results[0] if asked.results else call("pay", order=int(asked.message))


async def finish(session, urls, number):
    """As a client behind a load balancer would: the same request again, until the run has ended."""
    body, headers = {"message": str(number), "user": f"u{number}"}, {"Idempotency-Key": str(number)}
    url = urls[number % 2]
    while True:
        try:
            async with session.post(f"{url}/v1/runs", json=body, headers=headers) as response:
                assert response.status in (200, 202), await response.text()
                if response.status == 200:
                    return await response.json()
        except aiohttp.ClientError:
            url = urls[1]
        await asyncio.sleep(1)


async def test_500_runs_at_once_outlast_a_killed_instance(postgres, tmp_path):
    ledger = postgres.new_ledger()
    with Gate([], ledger=ledger) as gate, ExitStack() as stack:
        bank, provider = stack.enter_context(Endpoint()), stack.enter_context(FakeProvider(reply, repeat=True))
        (tmp_path / "app.toml").write_text(APP.format(url=bank.url))
        (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "pay"\nthen = "allow"\n')
        env = provider.env | {"CALLGATE_TOOL_SECRET": SECRET, "CALLGATE_LEASE_SECONDS": "8"}
        command = callgate("serve", tmp_path / "app.toml", "--port", 0, "--ledger", ledger, "--rate-limit", 10**6)
        servers = [stack.enter_context(in_process(command, tmp_path / f"{n}.log", env)) for n in range(2)]
        urls = [url() for _, url in servers]

        def pay(received):
            if len(bank.received) >= RUNS // 3:
                servers[0][0].kill()
            return 200, received.json["arguments"]["order"]

        bank.answer = pay
        headers = {"Authorization": f"Bearer {new_key(gate)[1]}"}
        async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
            runs = await asyncio.gather(*(finish(session, urls, number) for number in range(RUNS)))

        paid = Counter(each.json["arguments"]["order"] for each in bank.received)
        states = {number: run["calls"][0]["state"] for number, run in enumerate(runs)}
        print(Counter(states.values()), len(paid), "paid")
        assert servers[0][0].poll() is not None and provider.refused == []
        assert {run["status"] for run in runs} == {"done"} and set(paid.values()) == {1}
        assert all(state == "unknown" or (state == "done" and number in paid) for number, state in states.items())
        assert len(await gate.pending()) == Counter(states.values())["unknown"]
