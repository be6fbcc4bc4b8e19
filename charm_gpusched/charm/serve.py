"""The program of every PE in the plain form. The hook on `charm.start` does all its work."""

from charm4py import charm

if __name__ == "__main__":
    charm.start(lambda args: None)
