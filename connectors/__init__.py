"""Stores, listing, record readers and Parquet parts."""
