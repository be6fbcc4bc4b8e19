"""Offers the pool through other libraries' interfaces: concurrent.futures and joblib."""
