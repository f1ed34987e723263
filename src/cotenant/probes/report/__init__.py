"""The reports of probes: that of a probe job or of a log, and the section in a study's page."""
