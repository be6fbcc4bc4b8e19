"""The caller's side: the pool that programs call, its futures, and adapters for other libraries.

Start with pool.py. The work of a call is done in calls/, over a connection (connection.py) that
comes from plain/, from charm/ or from debugging.py.
"""
