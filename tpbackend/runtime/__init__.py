"""Workspaces, which every rank of a group can address, and the protocol that keeps the ranks in step on them."""
