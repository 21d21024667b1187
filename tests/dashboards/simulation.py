"""Hours of traffic in moments: real exporters on a fake clock, whose scrapes promtool evaluates the rules over."""

import heapq
import itertools
import json
import random
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

from killcord.budgets.rules import Ledger
from killcord.protocol.budget_api import EndRun, OpenRun
from killcord.sidecar.observers import DeadLetterObserver
from killcord.storage.database import SECOND
from killcord.storage.migrations import migrate
from killcord.storage.queues import events
from killcord.storage.schema import SCHEMA
from killcord.storage.sqlite.database import Sqlite
from tests.exporters.scraping import Exporter
from tests.support import FakeClock, program

DASHBOARDS = Path(__file__).parents[2] / "dashboards"
RULES = sorted((DASHBOARDS / "prometheus/rules").glob("*.yml"))


def promtool(*args):
    done = subprocess.run([program("promtool"), *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Simulation:
    def __init__(self, folder, interval=15, seed=0):
        self.interval = interval
        self.clock = FakeClock(0)
        self.targets = {"a": "a"}
        """The ledger that each instance exports, or None while it is down."""
        self._folder = folder
        self._chance = random.Random(seed)
        self._exporters = {}
        self._series = defaultdict(dict)
        self._scrapes = 0
        self._checks = []
        self._rules = Ledger(observers=[DeadLetterObserver()])
        self._ids = itertools.count()
        self._queue = []

    @property
    def now(self):
        return self.clock.now // SECOND

    def exporter(self, ledger):
        if ledger not in self._exporters:
            db = Sqlite(self._folder / f"{ledger}.db", self.clock)
            migrate(db, SCHEMA, events.SCHEMA)
            self._exporters[ledger] = Exporter(db)
        return self._exporters[ledger]

    def finish(self, version, runs, dead, ledger="a"):
        """Half of the dead letters are kills."""
        counts = Counter({(name, ("support", version, "completed")): runs - dead for name in ("runs", "deliveries")})
        for _ in range(dead):
            outcome, reason = self._chance.choice([("failed", "error"), ("killed", "step_budget_exceeded")])
            counts["runs", ("support", version, outcome)] += 1
            counts["deliveries", ("support", version, outcome)] += 1
            counts["dead_lettered_runs", ("support", version, reason)] += 1
            counts["kills", ("support", "planner", reason, "enforce")] += outcome == "killed"
        self.exporter(ledger).count(*((*series, amount) for series, amount in counts.items() if amount))

    def traffic(self, seconds, *streams):
        """Each stream is (version, runs a second, share dead-lettered), and maybe a ledger."""
        for _ in range(seconds // self.interval):
            for version, pace, share, *ledger in streams:
                runs = int(pace * self.interval + self._chance.random())
                self.finish(version, runs, sum(self._chance.random() < share for _ in range(runs)), *ledger)
            self._scrape()
            self.clock.advance(self.interval)

    def jobs(self, seconds, version, pace, *, doomed=0, retried=0, after=0, will_retry=False):
        """Runs through the ledger's own rules. The `retried` share fails once, and completes `after` seconds."""
        for _ in range(seconds):
            for _ in range(int(pace + self._chance.random())):
                run_id, luck = f"job-{next(self._ids)}", self._chance.random()
                again = doomed <= luck < doomed + retried
                self.deliver(run_id, version, fails=luck < doomed + retried, will_retry=again and will_retry)
                if again:
                    heapq.heappush(self._queue, (self.now + after, run_id))
            while self._queue and self._queue[0][0] <= self.now:
                self.deliver(heapq.heappop(self._queue)[1], version)
            if self.now % self.interval == 0:
                self._scrape()
            self.clock.advance(1)

    def deliver(self, run_id, version, *, fails=False, will_retry=False, by_hand=False):
        def work(tx):
            if by_hand:
                self._rules.note_person(tx, run_id)
            self._rules.open_run(tx, OpenRun(id=run_id, name="job", service="support", version=version, resumable=True))
            error, ending = "TimeoutError: no answer" if fails else None, "will_retry" if will_retry else None
            self._rules.end_run(tx, EndRun(run_id=run_id, error=error, ending=ending))

        self.exporter("a").db.transact(work)

    def _scrape(self):
        for instance, ledger in self.targets.items():
            samples = [(s.name, s.labels, s.value) for s in self.exporter(ledger).scrape()] if ledger else []
            for name, labels, value in (*samples, ("up", {}, int(ledger is not None))):
                labels = {**labels, "job": "killcord", "instance": instance}
                selector = ",".join(f"{label}={json.dumps(text)}" for label, text in labels.items())
                self._series[f"{name}{{{selector}}}"][self._scrapes] = value
        self._scrapes += 1

    def expect(self, expr, *samples):
        """Each sample is (labels, value), as of the last scrape."""
        self._checks.append(
            {
                "expr": expr,
                "eval_time": f"{self.now - self.interval}s",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples],
            }
        )

    def expect_firing(self, *labels, ever=False):
        alerts = 'ALERTS{alertstate="firing"}'
        query = f"max_over_time({alerts}[2d])" if ever else alerts
        self.expect(f"max by (alertname, version) ({query})", *((each, 1) for each in labels))

    def expect_unbroken(self, name, seconds):
        """The alert has been firing, for one version or another, at every evaluation of these last seconds."""
        firing = f'group(ALERTS{{alertname="{name}", alertstate="firing"}}) or vector(0)'
        self.expect(f"min_over_time(({firing})[{seconds}s:{self.interval}s])", ("{}", 1))

    def check(self):
        def values(found):
            return " ".join(
                f"{found[at]:f}" if at in found else "stale" if at - 1 in found else "_" for at in range(self._scrapes)
            )

        test = {
            "interval": f"{self.interval}s",
            "input_series": [{"series": series, "values": values(found)} for series, found in self._series.items()],
            "promql_expr_test": self._checks,
        }
        path = self._folder / "simulation.yml"
        path.write_text(
            json.dumps(
                {
                    "rule_files": list(map(str, RULES)),
                    "evaluation_interval": f"{self.interval}s",
                    "group_eval_order": [
                        "killcord-increases",
                        "killcord-dead-letters",
                        "killcord-agents",
                        "killcord-sidecar",
                    ],
                    "tests": [test],
                }
            )
        )
        for exporter in self._exporters.values():
            exporter.db.close()
        assert self._checks
        promtool("test", "rules", path)
