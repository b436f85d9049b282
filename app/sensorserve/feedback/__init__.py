"""Lab values, the offsets that follow from them, and drift."""
