"""History's Parquet files, and where they are kept."""
