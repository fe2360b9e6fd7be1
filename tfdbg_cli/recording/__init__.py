"""The on-disk format, debug URLs and importers."""
