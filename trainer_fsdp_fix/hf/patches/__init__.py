"""Every change that this package makes to other libraries."""
