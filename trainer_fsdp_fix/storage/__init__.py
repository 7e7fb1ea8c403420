"""Pieces to files and back, on one rank: formats, checksums and the life of a folder."""
