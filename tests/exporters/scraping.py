"""The real exporter over a real ledger, with counts made by hand."""

from prometheus_client import CollectorRegistry, generate_latest

from killcord.budgets import schema as budgets
from killcord.budgets.rules import Ledger
from killcord.exporters.prometheus import LedgerCollector
from killcord.recovery import schema as recovery
from killcord.storage.cleanup import archive
from killcord.storage.migrations import migrate


class Scrape(list):
    """Samples."""

    def of(self, name, **labels):
        return [sample for sample in self if sample.name == name and labels.items() <= sample.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.of(name, **labels))

    def by(self, label, name):
        return {value: self.total(name, **{label: value}) for value in {s.labels[label] for s in self.of(name)}}


class Exporter:
    """Making another on the same ledger is a restart."""

    def __init__(self, db, ledger=None):
        migrate(db, archive.SCHEMA, budgets.SCHEMA, recovery.SCHEMA)
        self.db = db
        self.collector = LedgerCollector(db, ledger or Ledger())

    def count(self, *counts):
        """Each is (name, labels, amount). They commit together."""
        self.db.transact(lambda tx: [tx.count(*count) for count in counts])

    def gather_all(self):
        """A scrape gathers for a few seconds at most, which a flood may outlast on a busy machine."""
        while self.collector.gather():
            pass

    def scrape(self):
        return Scrape(sample for family in self.collector.collect() for sample in family.samples)

    def text(self):
        registry = CollectorRegistry()
        registry.register(self.collector)
        return generate_latest(registry).decode()
