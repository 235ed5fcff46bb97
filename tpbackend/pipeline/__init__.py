"""Run the passes over a graph: plugins, order, cache key, the context, and the record of decisions."""
