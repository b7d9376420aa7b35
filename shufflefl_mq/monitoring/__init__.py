"""Status, metrics and the HTML report, all read from a run's state directories."""
