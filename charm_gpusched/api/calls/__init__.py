"""Takes a call from its arguments to its results, on the caller's side.

1. work.py checks the options (options.py) and pickles the function.
2. submitting.py opens a `Call` (call.py), which is one job of the scheduler.
3. The call pickles the items (items.py) and sends them through the `Client` (client.py).
4. It puts what comes back into one stream of (index, result) (stream.py).
5. A future (futures.py) or an iterator (iterator.py) reads that, and unpickles (results.py).
"""
