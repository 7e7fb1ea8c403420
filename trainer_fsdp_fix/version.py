"""The version of this package, which every manifest records."""

__version__ = "0.2.0"
