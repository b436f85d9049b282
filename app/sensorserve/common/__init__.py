"""Small parts that every layer may use. None of them imports torch or Polars."""
