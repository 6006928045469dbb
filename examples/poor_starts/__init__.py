"""The experiments of Tygert (2016), "Poor starting points in machine learning"."""
