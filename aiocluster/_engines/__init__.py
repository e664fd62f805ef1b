"""What speaks to clients: the HTTP/1.1 connection, and the adapters over it."""
