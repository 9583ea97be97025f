"""One file for each technique: its entries in the ledger, and how it is applied and undone."""
