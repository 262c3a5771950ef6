"""The classic loop transformations, which apply to any nest."""
