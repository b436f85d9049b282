"""The HTTP routes. Each module holds one group of routes, with the shapes of its answers."""
