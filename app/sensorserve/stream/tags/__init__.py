"""What each of the plant's tags last gave, and whether that still holds."""
