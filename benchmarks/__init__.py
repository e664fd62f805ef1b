"""Side-by-side measurements against the peers. Run with `make bench`."""
