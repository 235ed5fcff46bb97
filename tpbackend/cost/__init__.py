"""The cost model: how long a call takes on each path, from the rates of a chip and its link."""
