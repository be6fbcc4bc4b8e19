"""All use of the private parts of Charm4py and Charm++. `check.py` lists them."""
