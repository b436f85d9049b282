"""Makes a stored model ready to answer: compiles, checks and times it."""
