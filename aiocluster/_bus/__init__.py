"""The bus and shared state. Each process has an end, and the primary holds the hub too."""
