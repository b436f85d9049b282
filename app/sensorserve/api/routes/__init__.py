"""The HTTP routes. Each module holds one group of routes, with the schemas of its responses."""
