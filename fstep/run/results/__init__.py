"""Opening and exporting what a run has saved, with none of the run's data or code."""
