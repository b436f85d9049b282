"""HTTP: parse the request, call the service, encode the answer."""
