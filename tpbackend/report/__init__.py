"""What became of each collective, as a table, as JSON and as a page."""
