"""The database of lab values and served predictions, on SQLite or PostgreSQL."""
