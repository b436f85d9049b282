"""Users' files -> named numeric columns."""
