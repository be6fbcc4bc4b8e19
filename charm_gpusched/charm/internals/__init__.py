"""The private parts of Charm4py and Charm++ that the pool relies on."""
