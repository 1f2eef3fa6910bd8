"""The HTML pages: a run's report and a dataset's audit."""
