"""The pseudonym key, and Parquet files encrypted with it."""
