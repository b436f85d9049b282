"""Lab values, the correction and drift alarms that follow from them, and the prediction log."""
