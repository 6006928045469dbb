"""The methods of the Snapshot Ensembles paper, and ours, on the same training budget."""
