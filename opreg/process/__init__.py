"""Runs functions in supervised worker processes that share this process's ops and backends."""
