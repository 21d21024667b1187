"""`killcord proxy`: the gate behind a base URL, for any language."""
