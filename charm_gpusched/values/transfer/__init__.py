"""Copies large values from one host to another.

`storage.py` decides which blobs a PE needs and when it frees them. A *transport* moves the bytes:
`tcp.py` where the network allows, and else `through_charm.py`. `transports.py` says how to add one.
"""
