"""Outputs that become the next run's inputs."""
