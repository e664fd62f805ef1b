"""The primary: carries out what `_core` decides, and is the Cluster that users hold."""
