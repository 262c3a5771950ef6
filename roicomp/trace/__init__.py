"""From a Python call to a graph, and from the graph to its results. Only a compile imports xDSL."""
