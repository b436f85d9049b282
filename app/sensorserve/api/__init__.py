"""The FastAPI application: its middleware, access rules, routes, pages and fast path."""
