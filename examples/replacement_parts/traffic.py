"""Demo traffic for the dashboards: a good version, then a bad deploy, again and again."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import typer

import killcord
from examples.replacement_parts import agents, clients, naive, pipeline, points
from examples.replacement_parts.agents import Order
from examples.replacement_parts.world import World, make_order
from killcord._client import client
from killcord.errors import KillcordError

SLOPPY_PROMPT = "Read this receipt, and say whether it is covered."
SMUDGED = 0.02
_ROUTINE = {"sku": "hinge", "price": 12, "receipt_text": "Invoice, bought 3 months ago"}


class Shop:
    """One version at work, with the mishaps that any version has."""

    def __init__(self, first: bool) -> None:
        self._timeouts: set[tuple[str, str]] = set()
        self._overspending: set[str] = set()
        # These come at once, so that a short demo fills every panel. Those that need a person come in one version only.
        self._staged = [self._lose_reply, self._overspend, self._deliver_twice]
        self._staged += [self._deliver_twice_naively, self._ship_with_no_lookup, self._ask_approval] if first else []

    def reach(self, order_id: str, point: str, receipt: str | None) -> str | None:
        if point == "after labels" and order_id in self._overspending:
            with suppress(killcord.BudgetExceeded), killcord.call("gpt-4o", usd=1):
                pass
        if (order_id, point) in self._timeouts:
            self._timeouts.remove((order_id, point))
            return points.TIMEOUT
        return None

    def handle(self, number: int, order: Order) -> str:
        try:
            if number < len(self._staged):
                return self._staged[number](order.model_copy(update=_ROUTINE))
            if order.price > pipeline.APPROVAL_OVER:
                order = order.model_copy(update={"sku": "hinge", "price": 12})
            if number % 10 == 0:
                self._timeouts.add((order.id, "after labels" if number % 30 else "before labels"))
            return self._deliver_twice(order) if number % 25 == 0 else pipeline.handle(order)
        except KillcordError as error:
            return type(error).__name__

    def _lose_reply(self, order: Order) -> str:
        self._timeouts.add((order.id, "after labels"))
        return pipeline.handle(order)

    def _overspend(self, order: Order) -> str:
        self._overspending.add(order.id)
        return pipeline.handle(order)

    def _deliver_twice(self, order: Order) -> str:
        pipeline.handle(order)
        return pipeline.handle(order)

    def _deliver_twice_naively(self, order: Order) -> str:
        naive.handle(order)
        return naive.handle(order)

    def _ask_approval(self, order: Order) -> str:
        return pipeline.handle(order.model_copy(update={"sku": "mainboard", "price": 900}))

    def _ship_with_no_lookup(self, order: Order) -> str:
        self._timeouts.add((order.id, "after labels"))
        with pipeline.open_run(order), killcord.agent("execution"):
            part, shipment = pipeline.Part(sku=order.sku, price=order.price), pipeline.Shipment(address=order.address)
            killcord.operation(
                "reserve_part", label="Part reservation", key=order.id, params=part, perform=clients.reserve
            )
            killcord.operation(
                "create_label", label="Shipping label", key=order.id, params=shipment, perform=clients.create_label
            )
        return "shipped"


def run_version(number: int, runs: int, rate: float, seed: int) -> None:
    """In a process of its own, as a deploy is. Every other version has a prompt that forgets to ask for JSON."""
    version, bad, shop = f"1.{number}.0", number % 2 == 1, Shop(first=number == 0)
    points.install(shop.reach, version)
    if bad:
        agents.WARRANTY_PROMPT = SLOPPY_PROMPT
    print(f"Version {version} ({'bad' if bad else 'good'}): {runs} orders, {rate:g} a second", flush=True)
    chance, started, handled = random.Random(f"{seed}/{number}"), time.monotonic(), []
    with World() as world, ThreadPoolExecutor(32) as pool:
        os.environ.update(world.environment())
        for n in range(runs):
            time.sleep(max(started + n / rate - time.monotonic(), 0))
            order = make_order(chance, f"order-{uuid.uuid4().hex[:12]}", smudged=SMUDGED)
            handled.append(pool.submit(shop.handle, n, order))
    outcomes = Counter(each.result() for each in handled).most_common()
    print(f"Version {version}: " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes), flush=True)


def main(
    url: Annotated[str, typer.Option(envvar="KILLCORD_URL", help="The sidecar.")] = client.DEFAULT_URL,
    rate: Annotated[float, typer.Option(min=0.01, help="Orders a second.")] = 1,
    good: Annotated[float, typer.Option(min=0, help="Seconds of each good version.")] = 600,
    bad: Annotated[float, typer.Option(min=0, help="Seconds of each bad version.")] = 300,
    rounds: Annotated[int | None, typer.Option(min=1, help="Pairs of versions.", show_default="for ever")] = None,
    seed: int = 0,
) -> None:
    """Send orders through the example: 2% become dead letters in a good version, and 20% in a bad one."""
    os.environ["KILLCORD_URL"] = url
    try:
        client.current().send(client.Ask("/healthz"))
    except KillcordError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for number in range(rounds * 2) if rounds else itertools.count():
        arguments = (number, round(rate * (bad if number % 2 else good)), rate, seed)
        version = multiprocessing.get_context("spawn").Process(target=run_version, args=arguments, daemon=True)
        version.start()
        version.join()
        if version.exitcode:
            sys.exit(1)


if __name__ == "__main__":
    typer.run(main)
